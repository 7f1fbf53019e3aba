"""The two worked examples."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
from matplotlib.figure import Figure

from jaxreg import datasets, plot
from jaxreg.core.reports import Report
from jaxreg.likelihood.compare import CLOSED_FORM, compare
from jaxreg.linear.fit import OlsFit
from jaxreg.tree.fitting import regression_tree


def run_demo(output_directory: Path) -> None:
    print(f"Device: {jax.devices()[0].device_kind} (JAX {jax.__version__})\n", flush=True)
    output_directory.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor() as executor:  # compilation dominates, and runs in parallel
        futures = {
            "jaxreg-boston.png": executor.submit(_run_boston_example),
            "jaxreg-sine.png": executor.submit(_run_sine_example),
        }
    for name, future in futures.items():
        text, figure = future.result()
        figure.savefig(output_directory / name, dpi=130)
        print(f"{text}\n\nSaved {output_directory / name}\n", flush=True)


def _run_boston_example() -> tuple[str, Figure]:
    X, y, names, _ = datasets.boston()
    comparison = compare(X, y, optimizers=["lbfgs"])
    ols_fit = comparison[CLOSED_FORM].fit
    assert isinstance(ols_fit, OlsFit)
    mle_fit = comparison["lbfgs"].fit
    estimates = zip(("Intercept", *names), ols_fit.params, mle_fit.params, strict=True)
    rows = [
        [name, f"{ols_value:.9f}", f"{mle_value:.9f}"] for name, ols_value, mle_value in estimates
    ]
    # `ols` divides the residual sum of squares by df_resid, and maximum likelihood by n.
    rescaled_sigma = ols_fit.sigma * (ols_fit.df_resid / ols_fit.n_rows) ** 0.5
    rows.append(["log-likelihood", f"{ols_fit.loglik:.10f}", f"{mle_fit.loglik:.10f}"])
    rows.append(["σ, maximum-likelihood", f"{rescaled_sigma:.10f}", f"{mle_fit.sigma:.10f}"])
    title = "Boston: rooms (RM) on twelve raw columns"
    note = f"R² {ols_fit.r2:.10f}. The descent took {comparison['lbfgs'].steps} steps of L-BFGS."
    figure = Figure(layout="constrained")
    plot.convergence(comparison, ax=figure.subplots()).set_title(title)
    return Report.of(title, ["", CLOSED_FORM, "gradient descent"], rows, below=[note]), figure


def _run_sine_example() -> tuple[str, Figure]:
    X, y, *_ = datasets.noisy_sine()
    trees = [regression_tree(X, y, max_depth=depth) for depth in (2, 5)]
    figure = Figure(layout="constrained")
    plot.tree_steps(trees, X, y, ax=figure.subplots()).set_title("A noisy sine: depth 5 overfits")
    return f"A noisy sine: the tree of depth 2\n\n{trees[0].to_text()}", figure
