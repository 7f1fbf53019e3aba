"""Tail probabilities and quantiles of Student's t and Fisher's F, which JAX lacks.

`jax.scipy.special.betainc` takes x alone, and 1 − x is lost when the degrees of freedom are
many. The continued fraction of DiDonato and Morris takes both.
"""

import jax.numpy as jnp
from jax import lax
from jax.scipy.special import gammaincc, gammaln, ndtr, ndtri
from jaxtyping import Array, ArrayLike, Float

FRACTION_TERMS = 160
NEWTON_STEPS = 8
STIRLING_COEFFICIENTS = (1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)
Values = Float[Array, "..."]


def compute_f_tail(statistic: Values, df_numerator: ArrayLike, df_denominator: ArrayLike) -> Values:
    """P(F > statistic). Infinite `df_denominator` gives the chi-squared limit."""
    is_chi2 = jnp.isinf(df_denominator)
    log_tail, _ = _compute_log_f_tail(
        statistic, df_numerator, jnp.where(is_chi2, 1, df_denominator)
    )
    return jnp.where(
        is_chi2, compute_chi2_tail(statistic * df_numerator, df_numerator), jnp.exp(log_tail)
    )


def compute_chi2_tail(statistic: Values, df: ArrayLike) -> Values:
    return gammaincc(jnp.asarray(df, statistic.dtype) / 2, statistic / 2)


def compute_t_tail(t: Values, df: ArrayLike) -> Values:
    """P(|T| > |t|). Infinite `df` gives the normal distribution."""
    is_normal = jnp.isinf(df)
    log_tail, _ = _compute_log_f_tail(t * t, 1, jnp.where(is_normal, 1, df))
    return jnp.where(is_normal, 2 * ndtr(-jnp.abs(t)), jnp.exp(log_tail))


def compute_t_critical(level: Values, df: ArrayLike) -> Values:
    """The t with P(|T| < t) = level."""
    z = -ndtri((1 - level) / 2)
    is_normal = jnp.isinf(df)
    df = jnp.where(is_normal, 1, df).astype(z.dtype)

    def take_newton_step(_: int, log_t: Values) -> Values:
        # The log tail is concave in log t, so Newton's method overshoots at most once.
        log_tail, log_slope = _compute_log_f_tail(jnp.exp(2 * log_t), 1, df)
        return log_t + (log_tail - jnp.log1p(-level)) * jnp.exp(log_tail - log_slope) / 2

    guess = jnp.log(z + z * (z * z + 1) / (4 * df))
    return jnp.where(is_normal, z, jnp.exp(lax.fori_loop(0, NEWTON_STEPS, take_newton_step, guess)))


def _compute_log_f_tail(
    statistic: Values, df_numerator: ArrayLike, df_denominator: ArrayLike
) -> tuple[Values, Values]:
    """The logs of P(F > statistic) and of its negated derivative in log(statistic)."""
    a, b = (jnp.asarray(df, statistic.dtype) / 2 for df in (df_denominator, df_numerator))
    odds = statistic * b / a
    x, y = 1 / (1 + odds), 1 / (1 + 1 / odds)
    log_prefactor = -a * jnp.log1p(odds) - b * jnp.log1p(1 / odds) - _compute_log_beta(a, b)
    is_direct = y > (b + 1) / (a + b + 2)
    a, b, x, y = (jnp.where(is_direct, *pair) for pair in ((a, b), (b, a), (x, y), (y, x)))
    log_part = log_prefactor - jnp.log(_evaluate_beta_fraction(a, b, x, y))
    complement = jnp.log1p(-jnp.exp(jnp.where(is_direct, -1, log_part)))
    return jnp.where(is_direct, log_part, complement), log_prefactor


def _compute_log_beta(a: Values, b: Values) -> Values:
    """`betaln` loses up to half of the digits on JAX 0.11, where the GPU checks run."""
    a, b = jnp.minimum(a, b), jnp.maximum(a, b)

    def compute_stirling_remainder(x: Values) -> Values:
        return jnp.polyval(jnp.array(STIRLING_COEFFICIENTS, x.dtype), 1 / x**2) / x

    large = compute_stirling_remainder(b) - compute_stirling_remainder(a + b)
    large -= (a + b - 0.5) * jnp.log1p(a / b) + a * (jnp.log(b) - 1)
    return gammaln(a) + jnp.where(b < 16, gammaln(b) - gammaln(a + b), large)


def _evaluate_beta_fraction(a: Values, b: Values, x: Values, y: Values) -> Values:
    """xᵃ yᵇ / B(a, b), divided by the incomplete beta ratio at x = 1 − y."""
    leading_term = a * y - b * x + 1

    def add_term(i: Array, tail: Values) -> Values:
        m = (FRACTION_TERMS - i).astype(x.dtype)
        inner = m * (b - m) * x / (a + 2 * m - 1)
        numerator = inner * (a + m - 1) / (a + 2 * m - 1) * (a + b + m - 1) * x
        return numerator / (
            m + inner + (a + m) / (a + 2 * m + 1) * (leading_term + m * (1 + y)) + tail
        )

    return a * leading_term / (a + 1) + lax.fori_loop(
        0, FRACTION_TERMS, add_term, jnp.zeros_like(leading_term)
    )
