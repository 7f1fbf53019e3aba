import jax
import numpy as np
import pytest

import jaxreg
from tests.support import assert_allclose, make_regression_data, make_weights

X, y = make_regression_data()
COUNTS = np.random.default_rng(2).integers(4, size=(9, len(X)))


def repeat_rows(counts, *arrays):
    return [np.repeat(a, counts, 0) for a in arrays]


@pytest.mark.parametrize(
    ("fit", "options"),
    [(jaxreg.ols, {"cov": "hc3"}), (jaxreg.mle, {"likelihood": "student_t", "df": 5})],
)
def test_counts_are_repeated_rows(fit, options):
    counts = COUNTS[0] * (np.arange(len(X)) < 60)
    *rows, w = repeat_rows(counts, X, y, make_weights())
    actual = fit(X, y, weights=make_weights(), counts=counts, **options)
    expected = fit(*rows, weights=w, **options)
    for name in ("params", "stderr", "sigma", "loglik", "bic", "n_rows"):
        assert_allclose(getattr(actual, name), getattr(expected, name), 1e-7)


def test_vmap_over_counts_fails_only_where_a_nan_row_is_counted(x64):
    corrupted = X.copy()
    corrupted[0, 0] = np.nan
    fits = jax.vmap(lambda counts: jaxreg.ols(corrupted, y, counts=counts))(COUNTS)
    assert list(fits.ok) == list(COUNTS[:, 0] == 0) and fits.ok.any()
    for i in np.flatnonzero(fits.ok):
        rows, targets = repeat_rows(COUNTS[i], X, y)
        assert_allclose(fits.coef[i], np.linalg.lstsq(rows - rows.mean(0), targets)[0])


def test_counts_must_be_whole():
    with pytest.raises(ValueError, match=r"counts holds 0\.5 at row 0"):
        jaxreg.ols(X, y, weights=make_weights(), counts=np.full(len(X), 0.5), cov="hc3")
