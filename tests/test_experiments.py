import pytest
from matplotlib.image import imread

from experiments.__main__ import STUDIES
from experiments.study import run_studies


@pytest.mark.parametrize("name", STUDIES)
def test_quick_study_writes_figure_and_table(name, tmp_path):
    run_studies(STUDIES, [name, "--quick", "--out", str(tmp_path)])
    assert imread(tmp_path / f"{name}.png").std() > 0
    table = (tmp_path / f"{name}.md").read_text("utf-8")
    assert table.count("|\n") > 3 and "jax 0." in table and "| nan" not in table
