"""refcomp installs outside the checkout and works, with no C compiler on the PATH. Each test downloads packages."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest

from tests.checkout_support import ROOT, clone, environment

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
MATMUL, MODEL = (ROOT / "examples" / name for name in ("matmul.tvmscript", "stripes.onnxtxt"))
TUNE = f"refcomp tune {MATMUL} --trials 2 --work-dir records"
CLUSTER = f"""if __name__ == "__main__":
    import distributed, refcomp
    with distributed.Client(n_workers=1, host="127.0.0.1", dashboard_address=None) as client:
        print(len(refcomp.tune(refcomp.load({str(MATMUL)!r}), trials=2, workers=client).trials), "trials")
"""
FEATURES = {
    "arm": (f"refcomp run {ROOT / 'examples/stripes.tflite'} -t cortex-m7 --check", None, "the interpreter's bits"),
    "nvrtc": (f"refcomp show {MATMUL} -t cuda --stage source", None, "__global__"),
    "tune": (f"{TUNE} --plot plot.svg", None, "Costs are times"),
    "cluster": (f"{TUNE} --strategy random --workers x", f"python -c {shlex.quote(CLUSTER)}", "2 trials"),
    "cuda": (
        f"refcomp run {MATMUL} -t cuda",
        "refcomp doctor --json",
        '"cuda": {"status": "(ok|builds.*no usable)',
    ),
}
"""For each extra: a command that needs it, another to run with it if not the same, and what that prints."""
WITH_THE_OLDEST = "docs cli onnx_session onnx_operators arithmetic analysis tflite arm_targets tuner"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return clone(tmp_path_factory.mktemp("clone"))


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, repository], check=True, capture_output=True)
    return next(folder.glob("*.whl"))  # built from the sdist, so that is tested too


@pytest.fixture
def shell(tmp_path):
    """Runs a command in a new environment, whose PATH has git and nothing else, and returns what it printed."""
    (tools := tmp_path / "tools").mkdir()
    (tools / "git").symlink_to(shutil.which("git"))
    variables = environment(tmp_path / "venv", tools)

    def run(command, status=0, folder=tmp_path):
        done = subprocess.run(command, shell=True, cwd=folder, env=variables, capture_output=True, text=True)
        assert done.returncode == status, f"{command}\n{done.stdout[-6000:]}\n{done.stderr}"
        return done.stdout + done.stderr

    run("command -v cc || command -v gcc || command -v clang || exit 1", status=1)
    yield run
    shutil.rmtree(tmp_path / "venv")


def test_the_wheel_holds_the_whole_package(wheel, repository):
    files = subprocess.check_output(["git", "ls-files", "refcomp"], cwd=repository, text=True).split()
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == set(files)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_main_job(source, shell, wheel, repository, tmp_path):
    shell(f"pip install -q {wheel if source == 'wheel' else f'git+{repository.as_uri()}'}")
    assert shell("python -c 'import refcomp; print(refcomp.__file__)'").startswith(str(tmp_path))
    shell("python -c \"import numpy; numpy.save('x.npy', numpy.tile(numpy.float32([0, 0, 1, 1]), (1, 1, 16, 4)))\"")
    result = json.loads(shell(f"refcomp run {MODEL} -i x.npy --check --json"))
    assert result["matched"] and result["outputs"][0]["first"][0] > 0.9
    assert "<script" in shell(f"refcomp show {MATMUL} --html")
    assert "wrote" in shell(f"refcomp build {MODEL} -t cortex-m4 -o out")
    assert "without its cost model" in shell(TUNE)
    assert "extra. To add it" in json.loads(shell("refcomp doctor --json"))["targets"]["cuda"]["detail"]


@pytest.mark.parametrize("extra", FEATURES)
def test_a_missing_extra_gives_the_command_that_adds_it(extra, shell, wheel):
    if extra == "cuda" and sys.version_info >= (3, 15):
        pytest.skip("CuPy has no wheel for this Python")
    needy, then, printed = FEATURES[extra]
    shell(f"pip install -q {wheel}")
    for _ in range(1 + (extra == "cuda")):  # it takes NVRTC to build, and only then CuPy to run
        named, command = re.search(r"needs refcomp's (\w+) extra. To add it, run: (.*)", shell(needy, 2)).groups()
        shell(command)
    assert named == extra and re.search(printed, shell(then or needy))
    assert "Would install" not in shell(f"pip install --dry-run '{wheel}[{extra}]'")


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="the oldest packages are for the oldest Python")
def test_the_lower_bounds(shell, wheel, repository, tmp_path):
    wanted = [*PROJECT["dependencies"], *(package for extra in FEATURES for package in EXTRAS[extra])]
    assert all(">=" in package for package in wanted)
    pins = {package.partition(",")[0].replace(">=", "==") for package in wanted}
    shell(f"pip install -q {wheel} {' '.join(pins)} pytest hypothesis mpmath psutil onnxruntime")
    files = " ".join(f"tests/*/test_{name}.py" for name in WITH_THE_OLDEST.split())
    shell(f"PATH=$PATH:{os.defpath} python -m pytest -q --tb=short {files}", folder=repository)
    assert "2 trials" in shell(FEATURES["cluster"][1])
