import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from jaxreg.numerics import small_matmul
from tests.shapes.trace_fits import ShapeChecker

pytestmark = pytest.mark.shapes


def test_shape_annotations_hold_while_tracing():
    # A new process has no cached trace, which would skip the functions.
    command = [sys.executable, "-m", "tests.shapes.trace_fits"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert result.returncode == 0, result.stdout + result.stderr
    assert int(result.stdout.split()[0]) > 1000


def test_checker_reports_a_wrong_shape():
    checker = ShapeChecker()
    sys.setprofile(checker)
    try:
        small_matmul.sum_weighted_rows(np.ones((2, 3)), np.ones((3, 4)))
    finally:
        sys.setprofile(None)
    assert any("sum_weighted_rows, weights" in location for location in checker.violations)
