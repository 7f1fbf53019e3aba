import jax.numpy as jnp
import numpy as np
import pytest
from sklearn import ensemble, linear_model, metrics, tree
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from jaxreg import sklearn as estimators
from tests.support import assert_allclose, make_regression_data, make_weights


def test_multiprocess_grid_search_keeps_float64_precision():
    X, y = make_regression_data()
    y += 1e9  # float32 would lose all of the signal

    def run_grid_search(estimator, n_jobs):
        pipeline = make_pipeline(StandardScaler(), estimator)
        grid = {"linearregression__fit_intercept": [False, True]}
        return GridSearchCV(pipeline, grid, n_jobs=n_jobs).fit(X, y)

    actual = run_grid_search(estimators.LinearRegression(), 2)
    expected = run_grid_search(linear_model.LinearRegression(), 1)
    assert_allclose(actual.best_score_, expected.best_score_, 1e-6)
    assert_allclose(actual.predict(X), expected.predict(X), 1e-14)


@pytest.mark.parametrize(
    "options",
    [
        {"max_depth": 3},
        {"min_weight_fraction_leaf": 0.08},
        {"min_samples_leaf": 0.1},
        {"ccp_alpha": 0.05},
        {"min_impurity_decrease": 0.02},
    ],
)
def test_tree_parameters_match_scikit_learn(options):
    X, y = make_regression_data()
    weights = make_weights()
    actual, expected = (
        module.DecisionTreeRegressor(**options).fit(X, y, weights) for module in (estimators, tree)
    )
    assert_allclose(actual.predict(X), expected.predict(X))
    assert actual.get_n_leaves() == expected.get_n_leaves()


def test_balanced_class_weight_with_text_labels_matches_scikit_learn():
    X, y = make_regression_data()
    labels = np.where(y > np.quantile(y, 0.8), "high", "low")
    options = {"class_weight": "balanced", "max_depth": 1}
    actual, expected = (
        module.DecisionTreeClassifier(**options).fit(X, labels) for module in (estimators, tree)
    )
    assert_allclose(actual.predict_proba(X), expected.predict_proba(X))
    assert (actual.predict(X) == expected.predict(X)).all()


def test_out_of_bag_score_approximates_held_out_score():
    X, y = make_regression_data(1000)
    forest = estimators.RandomForestRegressor(40, oob_score=True, random_state=0).fit(
        X[:500], y[:500]
    )
    assert forest.oob_score_ == pytest.approx(forest.score(X[500:], y[500:]), abs=0.06)


def make_imbalanced_data():
    X, y = make_regression_data()
    is_high = y > np.quantile(y, 0.7)
    return X, np.where(is_high, "high", "low"), make_weights() * np.where(is_high, 1, 9)


@pytest.mark.parametrize("class_weight", ["balanced", "balanced_subsample", {"high": 3}])
@pytest.mark.parametrize("name", ["DecisionTreeClassifier", "RandomForestClassifier"])
def test_class_weight_with_sample_weight_matches_scikit_learn(name, class_weight):
    X, labels, sample_weight = make_imbalanced_data()
    options = {"class_weight": class_weight, "max_depth": 1, "max_features": None}
    if "Forest" in name:
        options |= {"n_estimators": 2, "bootstrap": False}
    elif class_weight == "balanced_subsample":
        with pytest.raises(ValueError, match="class_weight"):
            getattr(estimators, name)(**options).fit(X, labels)
        return
    actual, expected = (
        getattr(module, name)(**options).fit(X, labels, sample_weight).predict_proba(X)
        for module in (estimators, ensemble if "Forest" in name else tree)
    )
    assert_allclose(actual, expected)


def test_balanced_subsample_balances_each_bootstrap_sample():
    X, labels, sample_weight = make_imbalanced_data()
    options = {"class_weight": "balanced_subsample", "max_features": None, "random_state": 0}
    constant_X = np.zeros_like(X)  # each tree is one leaf, which holds its class shares
    actual, expected = (
        module.RandomForestClassifier(6, **options).fit(constant_X, labels, sample_weight)
        for module in (estimators, ensemble)
    )
    assert_allclose(actual.predict_proba(X), expected.predict_proba(X))
    forest = estimators.RandomForestClassifier(6, oob_score=True, **options).fit(X, labels)
    assert len(np.unique(forest.result_.nodes.threshold[:, 0])) > 1
    assert 0.7 < forest.oob_score_ < forest.score(X, labels)


def test_out_of_bag_predictions_reproduce_the_error_of_the_forest():
    X, y = make_regression_data()
    sample_weight = make_weights()
    sample_weight[::7] = 0
    forest = estimators.RandomForestRegressor(
        40, oob_score=metrics.mean_absolute_error, random_state=0
    )
    errors = y - forest.fit(X, y, sample_weight).oob_prediction_
    assert_allclose(np.average(errors**2, weights=sample_weight), forest.result_.oob_error)
    assert_allclose(forest.oob_score_, np.abs(errors).mean())


def test_out_of_bag_score_of_a_classifier_calls_the_metric():
    X, labels, _ = make_imbalanced_data()
    forest = estimators.RandomForestClassifier(5, oob_score=metrics.zero_one_loss, random_state=0)
    forest.fit(X, labels)
    assert np.isnan(forest.oob_decision_function_).any()  # five trees draw some rows every time
    assert_allclose(forest.oob_score_, forest.result_.oob_error)


def test_out_of_bag_score_of_two_targets_is_unweighted_mean():
    X, y = make_regression_data()
    targets = np.column_stack([100 * y, np.random.default_rng(5).normal(size=len(y))])
    # In smaller leaves several features tie, and only scikit-learn breaks such ties at random.
    options = {"min_samples_leaf": 5, "oob_score": True, "random_state": 0}
    actual, expected = (
        module.RandomForestRegressor(200, **options).fit(X, targets).oob_score_
        for module in (estimators, ensemble)
    )
    assert actual == pytest.approx(expected, abs=0.05) and actual < 0.5


@pytest.mark.parametrize(
    ("name", "attribute"),
    [
        ("RandomForestRegressor", "feature_importances_"),
        ("DecisionTreeClassifier", "feature_importances_"),
        ("DecisionTreeRegressor", "get_depth"),
        ("DecisionTreeRegressor", "get_n_leaves"),
        ("LinearRegression", "coef_"),
    ],
)
def test_unfitted_estimator_raises_not_fitted_error(name, attribute):
    with pytest.raises(NotFittedError):
        getattr(getattr(estimators, name)(), attribute)()


def test_mle_regressor_predicts_through_inverse_link():
    X, _ = make_regression_data()
    y = np.arange(len(X)) % 4

    def poisson(y, eta):
        return y * eta - jnp.exp(eta)

    actual = estimators.MLERegressor(likelihood=poisson, inverse_link="exp").fit(X, y)
    assert_allclose(
        actual.predict(X), estimators.MLERegressor(likelihood="poisson").fit(X, y).predict(X), 1e-6
    )
