"""`cross_validate`, against scikit-learn on the same folds."""

import jax
import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.model_selection import PredefinedSplit, cross_val_score
from sklearn.tree import DecisionTreeRegressor

import jaxreg
from tests.support import assert_allclose, make_regression_data

KEY = jax.random.key(0)
X, y = make_regression_data()


def compute_reference_errors(estimator, folds, X=X):
    cv = PredefinedSplit(folds)
    return -cross_val_score(estimator, X, y, cv=cv, scoring="neg_mean_squared_error")


def test_repeated_grid_search_matches_scikit_learn():
    grid = {"ridge": [100.0, 0.1], "intercept": [False, True]}
    result = jaxreg.cross_validate(jaxreg.ols, X, y, key=KEY, repeats=2, grid=grid)
    for setting, errors in zip(result.settings, result.fold_errors, strict=True):
        ridge = Ridge(setting["ridge"], fit_intercept=setting["intercept"])
        assert_allclose(errors, [compute_reference_errors(ridge, folds) for folds in result.folds])
    assert result.best == {"ridge": 0.1, "intercept": True} and "best" in result.summary()
    assert (result.folds[0] != result.folds[1]).any()
    assert_allclose(result.errors, result.fold_errors.mean((1, 2)))
    assert_allclose(result.stderr**2, result.fold_errors.var(2, ddof=1).mean(1) / 5)
    assert_allclose(result.fit.coef, Ridge(0.1).fit(X, y).coef_)


def test_collinear_folds_fall_back_to_qr():
    collinear = np.column_stack([X[:, :2], X[:, 0] + X[:, 1]])
    result = jaxreg.cross_validate(jaxreg.ols, collinear, y, key=KEY)
    assert_allclose(
        result.fold_errors[0, 0], compute_reference_errors(Ridge(0), result.folds[0], X[:, :2])
    )


def test_grouped_pruning_grid_matches_scikit_learn():
    x = X[:, :1].astype("float32").astype(float)
    groups = np.arange(100) % 20
    grid = {"max_depth": [1, 3, None], "ccp_alpha": [0, 0.05]}
    result = jaxreg.cross_validate(jaxreg.regression_tree, x, y, key=KEY, groups=groups, grid=grid)
    folds = result.folds[0]
    assert (folds.reshape(5, 20) == folds[:20]).all() and list(np.bincount(folds)) == [20] * 5
    for setting, errors in zip(result.settings, result.fold_errors, strict=True):
        assert_allclose(
            errors[0], compute_reference_errors(DecisionTreeRegressor(**setting), folds, x)
        )
    assert_allclose(
        result.fit.predict(x), DecisionTreeRegressor(**result.best).fit(x, y).predict(x)
    )


def test_default_classification_loss_is_error_rate():
    labels = np.where(np.arange(100) < 70, "common", "rare")
    result = jaxreg.cross_validate(jaxreg.classification_tree, X, labels, key=KEY, max_depth=0)
    assert_allclose(result.error, 0.3)
    assert result.fit.predict(X[0]) == "common"


def test_invalid_options_raise_value_error():
    with pytest.raises(ValueError, match="folds=5 requires at least 5 groups; got 2"):
        jaxreg.cross_validate(jaxreg.ols, X, y, key=KEY, groups=np.arange(100) % 2)
    with pytest.raises(ValueError, match="ridge must be at least 0"):
        jaxreg.cross_validate(jaxreg.ols, X, y, key=KEY, grid={"ridge": [-1]})
