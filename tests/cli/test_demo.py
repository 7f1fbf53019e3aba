import subprocess
import sys

from matplotlib.image import imread


def test_demo_prints_both_examples_and_saves_figures(tmp_path):
    command = [sys.executable, "-m", "jaxreg", "demo", "--out", str(tmp_path)]
    text = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout
    assert text.startswith("Device: ") and "if X[0] <= 3.13275045531" in text
    for value in ("8.663738217", "-0.854253154", "-372.0502383941", "0.5047654656"):
        assert text.count(value) == 2
    assert [imread(path).std() > 0 for path in tmp_path.glob("*.png")] == [True, True]


def test_help_does_not_load_jax():
    command = [sys.executable, "-X", "importtime", "-m", "jaxreg", "--help"]
    process = subprocess.run(command, capture_output=True, encoding="utf-8", check=True)
    assert "demo" in process.stdout and "jaxlib" not in process.stderr
