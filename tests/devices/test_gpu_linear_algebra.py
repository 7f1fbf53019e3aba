"""The GPU's kernels for the Gram product, QR and L-BFGS, against float64 references."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import expit

import jaxreg
from jaxreg.linear import qr, tsqr
from jaxreg.numerics import tall_matmul
from jaxreg.optimization.lbfgs import scale_by_matrix_lbfgs
from jaxreg.runtime.control_flow import jit_highest_precision
from tests.support import add_intercept_column, assert_allclose, make_regression_data, make_weights

pytestmark = pytest.mark.usefixtures("as_gpu")


@pytest.mark.parametrize(
    ("leading_count", "trailing_count"), [(2, 16), (2, 128), (5, 64), (1, 0), (2, 830)]
)
def test_gram_matrix_has_float32_accuracy(leading_count, trailing_count):
    shape = (5003, leading_count + trailing_count)
    A = np.random.default_rng(0).normal(0.7, size=shape).astype("float32")
    actual = jit_highest_precision(tall_matmul.compute_gram_matrix)(*np.hsplit(A, [leading_count]))
    expected = A.T.astype(float) @ A
    assert_allclose(actual, expected, rtol=0, atol=8 * np.finfo("float32").eps * expected.max())


def test_weighted_gram_matrix_is_differentiable_at_zero_weight(x64):
    A = make_regression_data(50)[0]
    row_weights = make_weights(50) * (np.arange(50) % 2)

    def compute_trace(row_weights):
        return jnp.trace(tall_matmul.compute_weighted_gram_matrix(A[:, :1], A[:, 1:], row_weights))

    trace, gradient = jax.jit(jax.value_and_grad(compute_trace))(row_weights)
    assert_allclose(trace, row_weights @ (A**2).sum(1))
    assert_allclose(gradient, (A**2).sum(1))


@pytest.mark.parametrize("target_count", [1, 9])
def test_tsqr_handles_zero_and_collinear_batches(target_count, monkeypatch):
    compute_qr = qr._compute_householder_qr
    row_counts = []

    def record_row_count(matrix, target):
        row_counts.append(len(matrix))
        return compute_qr(matrix, target)

    monkeypatch.setattr(qr, "_compute_householder_qr", record_row_count)
    rng = np.random.default_rng(0)
    A = rng.normal(size=(400_003, 6))
    targets = rng.normal(size=(400_003, target_count))
    A[:, 1] = 0
    A[:, 3] = 2 * A[:, 2]
    A[:3000, 0] = 0
    A[:9000, 4] = A[:9000, 5]
    A[20_000:90_000] = 0
    targets[20_000:50_000] = 0
    A = A.astype("float32")
    targets = targets.astype("float32")
    factor = qr.compute_qr(jnp.asarray(A), jnp.asarray(targets))
    assert max(row_counts) <= tsqr.MAX_UNBATCHED_ROWS
    matrix, target, orthogonal_rss = (np.asarray(array, float) for array in factor)
    A = A.astype(float)
    targets = targets.astype(float)
    tolerance = 2e-6 * len(A)
    assert matrix.shape == (6, 6) and not np.tril(matrix, -1).any()
    assert_allclose(matrix.T @ matrix, A.T @ A, rtol=0, atol=4 * tolerance)
    assert_allclose(matrix.T @ target, A.T @ targets, rtol=0, atol=tolerance)
    assert_allclose(
        (target**2).sum(0) + orthogonal_rss, (targets**2).sum(0), rtol=0, atol=tolerance
    )


@pytest.mark.parametrize("multiplier", [np.nan, 1.01])
def test_tsqr_falls_back_when_one_batch_is_inaccurate(multiplier, monkeypatch):
    X, y = (jnp.asarray(array, "float32") for array in make_regression_data(9000))
    factorize_batches = tsqr._factorize_batches
    monkeypatch.setattr(
        tsqr, "_factorize_batches", lambda a: factorize_batches(a).at[7].mul(multiplier)
    )
    actual = jax.jit(lambda X, y: qr.compute_qr(X, y[:, None]))(X, y)
    assert_allclose(actual.matrix, jnp.linalg.qr(X, mode="r"), atol=1e-4, rtol=1e-6)


def test_ols_finds_rank_with_sorted_indicator_columns():
    X, y = (array.astype("float32") for array in make_regression_data(50_001))
    indicators = np.arange(len(X))[:, None] // 20_000 == np.arange(3)
    X = np.hstack([X, indicators], dtype="float32")
    fit = jaxreg.ols(*jax.device_put((X, y)))
    design = add_intercept_column(X)
    assert fit.rank == 6
    assert_allclose(design @ fit.params, design @ np.linalg.lstsq(design, y)[0], atol=2e-5)


@pytest.mark.parametrize("intercept", [True, False])
def test_multioutput_hc3_stderr_matches_formula(intercept):
    X, y = make_regression_data(5003)
    row_weights = make_weights(5003) * (np.arange(5003) % 7 > 0)
    targets = np.column_stack([y, y * X[:, 0]])
    design = np.sqrt(row_weights)[:, None] * (add_intercept_column(X) if intercept else X)
    X[row_weights == 0] = np.nan
    fit = jaxreg.ols(X, targets, weights=row_weights, intercept=intercept, cov="hc3")
    inverse = np.linalg.pinv(design)
    targets = np.sqrt(row_weights)[:, None] * targets
    leverage = (design * inverse.T).sum(1, keepdims=True)
    residuals = (targets - design @ (inverse @ targets)) / (1 - leverage)
    assert_allclose(fit.stderr, np.sqrt(inverse**2 @ residuals**2).T)


def test_logistic_standard_errors_invert_the_information_matrix():
    X, y = make_regression_data(5003, noise=3)
    row_weights = make_weights(5003) * (np.arange(5003) % 7 > 0)
    y = (y > np.median(y)).astype(float)
    design = add_intercept_column(X)
    X[row_weights == 0] = np.nan
    fit = jaxreg.mle(X, y, weights=row_weights, likelihood="bernoulli")
    mean = expit(design @ fit.params)
    assert_allclose(design.T @ (row_weights * (y - mean)) / len(y), 0, atol=1e-8)
    information = design.T * row_weights * mean * (1 - mean) @ design
    assert_allclose(fit.stderr, np.sqrt(np.diag(np.linalg.inv(information))))


def test_matrix_lbfgs_matches_two_loop_recursion(x64):
    rng = np.random.default_rng(0)
    design = rng.normal(size=(30, 12))
    points = rng.normal(size=(11, 12))
    points[6] = points[5]  # a pair of zero curvature
    gradients = points @ design.T @ design + np.sin(points)

    def compute_directions(transformation):
        def update_state(state, inputs):
            return transformation.update(inputs[1], state, inputs[0])[::-1]

        return jax.lax.scan(update_state, transformation.init(jnp.zeros(12)), (points, gradients))[
            1
        ]

    expected = compute_directions(optax.scale_by_lbfgs(4))
    assert_allclose(compute_directions(scale_by_matrix_lbfgs(4)), expected, atol=1e-12)
