"""Least squares, and the inference that every linear predictor shares."""
