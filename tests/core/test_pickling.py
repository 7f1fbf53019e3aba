import copy
import pickle
import pickletools
from pathlib import Path

import numpy as np
import pytest

import jaxreg
from tests.io.kinds import compute_outputs

SAVED_FILES = sorted((Path(__file__).parents[1] / "io" / "version2").glob("*.jaxreg"))


@pytest.mark.parametrize("path", SAVED_FILES, ids=lambda path: path.stem)
def test_pickle_names_no_class_of_jaxreg(path):
    model = jaxreg.load(path)
    data = pickle.dumps(model)
    names = {argument for _, argument, _ in pickletools.genops(data) if isinstance(argument, str)}
    assert {name for name in names if name.startswith("jaxreg")} == {"jaxreg.io.pickling"}
    expected = compute_outputs(path.stem, model)
    np.testing.assert_array_equal(compute_outputs(path.stem, pickle.loads(data)), expected)
    np.testing.assert_array_equal(compute_outputs(path.stem, copy.deepcopy(model)), expected)
