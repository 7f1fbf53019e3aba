import jax
import numpy as np
import pytest

import jaxreg
from jaxreg.runtime import resources


def make_zeros(*shape):
    return np.broadcast_to(np.float32(0), shape)


@pytest.mark.parametrize(
    ("work", "remedy"),
    [
        (lambda: jaxreg.ols(make_zeros(10**6, 10**5), make_zeros(10**6)), "Use fewer"),
        (lambda: jaxreg.mle(make_zeros(10**6, 10**5), make_zeros(10**6)), "Use fewer"),
        (lambda: jaxreg.ols_stream([(make_zeros(2, 10**5), make_zeros(2))]), "Use fewer"),
        (lambda: jaxreg.regression_tree(make_zeros(10**8, 1000), make_zeros(10**8)), "max_depth"),
        (
            lambda: jaxreg.regression_forest(
                make_zeros(10**6, 2), make_zeros(10**6), key=jax.random.key(0), n_trees=10**4
            ),
            "max_depth",
        ),
    ],
)
def test_oversized_fit_raises_memory_error_with_its_size(work, remedy, monkeypatch):
    monkeypatch.setattr(resources, "get_memory_limit", lambda: 2**34)
    with pytest.raises(MemoryError, match=rf"may need [\d,.]+ GiB.*has 16.0 GiB.*{remedy}"):
        work()


@pytest.mark.parametrize(
    ("membership", "limit_file"),
    [
        ("0::/slurm/job/step", "slurm/job/memory.max"),
        ("4:cpu,memory:/job", "memory/job/memory.limit_in_bytes"),
    ],
)
def test_limit_of_a_nested_cgroup_is_found(membership, limit_file, tmp_path, monkeypatch):
    (tmp_path / limit_file).parent.mkdir(parents=True)
    (tmp_path / limit_file).write_text("1000000\n")
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / "membership").write_text(membership)
    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    assert resources.get_host_memory.__wrapped__() == 1_000_000


def test_host_work_is_not_held_to_the_limit_of_a_gpu(monkeypatch):
    monkeypatch.setattr(resources, "get_memory_limit", lambda: 2**28)
    monkeypatch.setattr(resources, "get_host_memory", lambda: 2**30)
    resources.check_memory(2**29, "Reading", "", on_host=True)
    with pytest.raises(MemoryError, match=r"host has 1\.0 GiB"):
        resources.check_memory(2**31, "Reading", "", on_host=True)
