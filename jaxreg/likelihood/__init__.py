"""Maximum likelihood estimation of models with linear predictors."""
