"""Every example in the docstrings and the manual runs, and prints what it shows."""

import doctest
import importlib
import re
from pathlib import Path

import jax
import pytest

import jaxreg
from jaxreg.runtime.xla_compat import reset_cache

ROOT = Path(__file__).parents[1]
GLOBAL_SETTINGS = (
    "jax_enable_x64",
    "jax_compilation_cache_dir",
    "jax_compilation_cache_max_size",
    "jax_persistent_cache_min_compile_time_secs",
)
BLOCK = re.compile(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if BLOCK.search(page.read_text("utf-8"))
]
MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(ROOT.glob("jaxreg/**/*.py"))
    if ">>>" in path.read_text("utf-8")
]


@pytest.fixture(autouse=True)
def isolate_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {name: jax.config.values[name] for name in GLOBAL_SETTINGS}
    yield
    for name, value in settings.items():
        jax.config.update(name, value)
    reset_cache()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, capsys):
    names = {}
    for code, shown in BLOCK.findall(page.read_text("utf-8")):
        exec(code, names)
        assert capsys.readouterr().out == shown


@pytest.mark.parametrize("name", MODULES)
def test_docstrings(name):
    module = importlib.import_module(name)
    failed, tried = doctest.testmod(module, extraglobs={"jaxreg": jaxreg, "jax": jax})
    assert tried and not failed


def test_relative_links_resolve():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text("utf-8")):
            assert (page.parent / link).exists(), f"{page.name}: {link}"
