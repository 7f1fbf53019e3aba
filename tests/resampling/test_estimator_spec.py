"""The `EstimatorSpec` of built-in and custom fit functions."""

from functools import wraps

import jaxreg
from jaxreg.resampling.estimator_spec import EstimatorSpec, get_estimator_spec


def test_builtin_specs_describe_each_fit():
    ols = get_estimator_spec(jaxreg.ols)
    tree = get_estimator_spec(jaxreg.classification_tree)
    forest = get_estimator_spec(jaxreg.regression_forest)
    assert ols.is_builtin and ols.fast_variant and not ols.takes_key
    assert tree.is_classifier and tree.is_prunable
    assert forest.takes_key and forest.is_tree_based and not forest.is_prunable


def test_custom_fit_gets_default_spec():
    def fit_custom(X, y, counts=None):
        return jaxreg.ols(X, y, counts=counts)

    assert get_estimator_spec(fit_custom) == EstimatorSpec(function=fit_custom)


def test_wrapper_of_builtin_fit_is_not_builtin():
    spec = get_estimator_spec(wraps(jaxreg.ols)(lambda *args, **kwargs: None))
    assert not spec.is_builtin and spec.fast_variant is None
