"""Counts equal repeated rows, and a row of weight zero equals a removed row."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxreg
from tests.properties.designs import SHAPES, assert_results_close, draw_dataset

KEY = jax.random.key(0)
NEW_ROWS = np.ones((1, SHAPES["tall"][1]))


def collect_linear_results(fit, X):
    names = [
        "params",
        "stderr",
        "cov",
        "sigma",
        "loglik",
        "aic",
        "bic",
        "pvalues",
        "n_rows",
        "rank",
    ]
    names += (
        ["r2", "r2_adj", "df_resid"]
        if isinstance(fit, jaxreg.OlsFit)
        else ["extra", "extra_stderr"]
    )
    results = {name: getattr(fit, name) for name in names}
    return results | {"interval": fit.predict_interval(X, kind="mean")}


def make_ols_case(**options):
    def compute_results(X, y, ridge, groups, **row_options):
        cluster_options = {"groups": groups} if options.get("cov") == "cluster" else {}
        return collect_linear_results(
            jaxreg.ols(X, y, ridge=ridge, **options, **cluster_options, **row_options), NEW_ROWS
        )

    return compute_results


def make_mle_case(transform=lambda y: y, **options):
    def compute_results(X, y, ridge, groups, **row_options):
        fit = jaxreg.mle(X[:, 1:3], transform(y[:, 0]), **options, **row_options)
        return collect_linear_results(fit, NEW_ROWS[:, 1:3])

    return compute_results


def compute_path_results(X, y, ridge, groups, **row_options):
    path = jaxreg.ridge_path(X, y, ridges=[ridge, 5], **row_options)
    return path.params, path.df, path.gcv, jaxreg.correlation(X, **row_options)


def compute_resampling_results(X, y, ridge, groups, **row_options):
    scores = jaxreg.cross_validate(jaxreg.ols, X, y, key=KEY, ridge=ridge, **row_options)
    resampled = jaxreg.bootstrap(
        jaxreg.ols, X, y, key=KEY, n_resamples=10, ridge=1.0, **row_options
    )
    return scores.fold_errors, scores.fit.params, resampled.replicates, resampled.acceleration


CASES = {
    **{f"ols {cov}": make_ols_case(cov=cov) for cov in ("classical", "hc1", "hc2", "cluster")},
    "ridge_path": compute_path_results,
    "gaussian": make_mle_case(cov="sandwich"),
    "heteroskedastic": make_mle_case(likelihood="heteroskedastic"),
    "poisson": make_mle_case(np.square, likelihood="poisson", cov="sandwich"),
    "custom": make_mle_case(likelihood=lambda y, eta: -jnp.sqrt(1 + (y - eta) ** 2)),
    "resampling": compute_resampling_results,
}


@pytest.mark.parametrize("name", CASES)
@settings(max_examples=12)
@given(draw_dataset("tall"), st.integers(0, 99))
def test_counts_equal_repeated_rows(name, data, seed):
    X, y, weights, ridge = data
    # The total count is between 33 and 64, so every example shares one padded length.
    counts = np.random.default_rng(seed).permutation(np.repeat([0, 1, 2, 3], [4, 22, 10, 4]))
    groups = np.arange(len(X)) % 11
    index = np.repeat(np.arange(len(X)), counts * (weights > 0))
    compute_results = partial(CASES[name], ridge=ridge)
    ones = np.ones(len(index), int)
    expected = compute_results(
        X[index], y[index], groups=groups[index], weights=weights[index], counts=ones
    )
    X = np.where((counts * weights == 0)[:, None], np.nan, X)
    actual = compute_results(X, y, groups=groups, weights=weights, counts=counts)
    assert_results_close(actual, expected, 1e-6)


@pytest.mark.filterwarnings("ignore::jaxreg.FitWarning")
def test_mini_batch_steps_skip_zero_weight_rows():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 2))
    y = rng.normal(size=60)
    is_kept = rng.random(60) < 0.8
    fit = partial(jaxreg.mle, batch_size=8, key=KEY, learning_rate=0.01, max_steps=20)
    expected = fit(X[is_kept], y[is_kept], weights=np.ones(is_kept.sum()))
    assert_results_close(fit(X, y, weights=1.0 * is_kept).params, expected.params)
