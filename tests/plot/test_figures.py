import io

import numpy as np
import pytest
import statsmodels.formula.api as smf
from matplotlib import pyplot
from matplotlib.figure import Figure
from scipy import stats

import jaxreg
from jaxreg import plot
from tests.support import assert_allclose, make_frame

MARKUP_NAME = r"_$\oops$<b>"  # invalid as mathtext, so drawing fails unless it is escaped
DATA = make_frame()
X = DATA[["x", "z"]].rename(columns={"x": MARKUP_NAME})
Y = DATA.y


@pytest.fixture
def ax():
    ax = Figure().subplots()
    yield ax
    ax.figure.savefig(io.BytesIO(), format="png")


def test_correlations_matches_pandas_for_numeric_columns(ax):
    data = DATA.rename(columns={"x": MARKUP_NAME})
    assert plot.correlations(data, ax=ax) is ax
    assert_allclose(ax.images[0].get_array(), data.corr(numeric_only=True))


def test_scatter_draws_histogram_for_many_rows(ax):
    plot.scatter(np.random.default_rng(0).normal(size=(200_000, 2)), 0, 1, ax=ax)
    counts = ax.collections[0].get_array()
    assert counts.sum() == 200_000 and counts.size < 25_000


def test_fit_line_passes_through_means_with_nested_bands(ax):
    plot.fit_line(jaxreg.ols(X, Y), X, Y, feature=MARKUP_NAME, ax=ax)
    assert_allclose(np.interp(X[MARKUP_NAME].mean(), *ax.lines[0].get_data()), Y.mean())
    confidence_width, prediction_width = (
        np.ptp(band.get_paths()[0].vertices[:, 1]) for band in ax.collections[1:]
    )
    assert confidence_width < prediction_width


def test_coefficients_draws_confidence_intervals(ax):
    plot.coefficients(fit := jaxreg.ols(X, Y), ax=ax)
    assert_allclose(np.array(ax.collections[0].get_segments())[:, :, 0], fit.conf_int()[1:])


def test_residual_plots_match_statsmodels():
    axes = plot.diagnostics(jaxreg.fit("y ~ x + z", DATA), DATA)
    pyplot.close("all")
    reference = smf.ols("y ~ x + z", DATA).fit()
    standardized = reference.get_influence().resid_studentized_internal
    leverage = reference.get_influence().hat_matrix_diag
    expected_points = {
        plot.residuals: (reference.fittedvalues, reference.resid),
        plot.qq: (stats.norm.ppf((np.arange(100) + 0.5) / 100), np.sort(standardized)),
        plot.scale_location: (reference.fittedvalues, np.sqrt(abs(standardized))),
        plot.influence: (leverage, standardized),
    }
    for panel_ax, (draw, expected) in zip(axes.flat, expected_points.items(), strict=True):
        standalone_ax = draw(jaxreg.ols(X, Y), X, Y, ax=Figure().subplots())
        for ax in (panel_ax, standalone_ax):
            assert_allclose(ax.collections[0].get_offsets().T, expected, 1e-7)


def test_optimizer_paths_end_at_closed_form(ax):
    comparison = jaxreg.compare(X, Y, optimizers={MARKUP_NAME: "lbfgs"})
    plot.paths(comparison, ax=ax)
    assert_allclose(ax.lines[0].get_xydata()[-1], ax.lines[-1].get_xydata()[0], 1e-7)
    assert plot.convergence(comparison, ax=Figure().subplots()).lines[0].get_ydata()[-1] < 1e-8


@pytest.mark.parametrize("depth", [0, 2, 5])
def test_tree_diagram_boxes_do_not_overlap(depth):
    ax = plot.tree_diagram(jaxreg.regression_tree(X, Y), max_depth=depth)
    ax.figure.draw_without_rendering()
    pyplot.close("all")
    boxes = [
        text.get_bbox_patch().get_window_extent() for text in ax.texts if "row" in text.get_text()
    ]
    assert depth < len(boxes) < 2 ** (depth + 1)
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * len(boxes)


def test_tree_plots_show_regions_importances_and_thresholds(ax):
    tree = jaxreg.classification_tree(X, np.where(X.z > 0, MARKUP_NAME, "a"))
    image = plot.tree_regions(tree, X, tree.predict(X), ax=ax).images[0].get_array()
    assert (image[0] == 1).all() and (image[-1] == 0).all()
    bars = plot.importances(tree, ax=Figure().subplots()).patches
    assert [bar.get_width() for bar in bars] == [1, 0]
    x, y, *_ = jaxreg.datasets.noisy_sine()
    steps = plot.tree_steps(jaxreg.regression_tree(x, y, max_depth=2), x, y, ax=Figure().subplots())
    assert_allclose(
        steps.patches[0].get_data().edges[1:-1], [0.513901088514, 3.13275045531, 3.85022857897]
    )
