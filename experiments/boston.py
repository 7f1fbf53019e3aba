"""The Boston data: correlations, and the fit by least squares and by each optimizer."""

import pandas as pd

import jaxreg
from experiments.study import create_panels
from jaxreg import plot


def run_study(quick):
    X, y, names, target = jaxreg.datasets.boston()
    X = pd.DataFrame(X, columns=names)
    y = pd.Series(y, name=target)
    options = {"optimizers": ["lbfgs"]} if quick else {}
    comparison = jaxreg.compare(X, y, **options)
    ols_fit = comparison["closed form"].fit
    mle_fit = comparison["lbfgs"].fit

    figure, axes = create_panels(2, 2, 6, 5)
    plot.correlations(X.join(y), ax=axes[0, 0])
    plot.fit_line(ols_fit, X, y, feature="LSTAT", ax=axes[0, 1])
    plot.convergence(comparison, ax=axes[1, 0])
    plot.paths(comparison, params=("DIS", "LSTAT"), ax=axes[1, 1])
    estimates = zip(
        ols_fit.param_names, ols_fit.params.tolist(), mle_fit.params.tolist(), strict=True
    )
    return figure, [
        {"term": name, "closed form": f"{ols_value:.9f}", "L-BFGS": f"{mle_value:.9f}"}
        for name, ols_value, mle_value in estimates
    ]
