"""relayq as strangers install it, run from another folder. Its dependencies are this interpreter's."""

import os
import shutil
import subprocess
import sys
import venv
from importlib.metadata import distributions
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_models import relative_error, run_onnxruntime

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PIP = sys.executable, "-m", "pip", "--isolated", "--disable-pip-version-check", "--no-cache-dir"
OFFLINE = "--no-index", "--no-deps", "--no-build-isolation"
CALL = (
    "import numpy, relayq\n"
    "numpy.save('result.npy', relayq.load('model.so')(numpy.load('sample.npy')))\n"
    "print(relayq.__file__)"
)


def run(*command, cwd, **variables):
    """The variables of a surrounding git hook would send git to another repository."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    env = inherited | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_sources(folder):
    shutil.copytree(ROOT / "relayq", folder / "relayq", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def package_files(folder):
    files = (path for path in (folder / "relayq").rglob("*") if path.is_file())
    return {path.relative_to(folder) for path in files if "__pycache__" not in path.parts}


def install(requirement, sources, site):
    run(*PIP, "install", *OFFLINE, "--no-compile", "--target", site, requirement, cwd=site)
    assert package_files(site) == package_files(sources)
    shutil.rmtree(sources)
    return site


@pytest.fixture(scope="module")
def from_wheel(tmp_path_factory):
    sources = copy_sources(tmp_path_factory.mktemp("sources"))
    run(*PIP, "wheel", *OFFLINE, ".", cwd=sources)
    return install(next(sources.glob("*.whl")), sources, tmp_path_factory.mktemp("site"))


@pytest.fixture(scope="module")
def from_git(tmp_path_factory):
    if not shutil.which("git"):
        pytest.skip("installing from a git URL needs git on PATH")
    sources = copy_sources(tmp_path_factory.mktemp("sources"))
    author = "-c", "user.name=Test", "-c", "user.email=test@example.invalid"
    for words in (["init"], ["add", "."], [*author, "commit", "-m", "Add everything"]):
        run("git", *words, cwd=sources, GIT_CONFIG_GLOBAL=os.devnull, GIT_CONFIG_NOSYSTEM=1)
    return install(f"git+{sources.as_uri()}", sources, tmp_path_factory.mktemp("site"))


def test_the_base_package_pins_no_tvm(from_wheel):
    (package,) = distributions(path=[str(from_wheel)])
    pins = [requirement for requirement in package.requires if "tvm" in requirement]
    assert pins and all("extra ==" in requirement for requirement in pins)


@pytest.mark.parametrize(
    ("installed", "target"),
    [("from_wheel", "cpu"), ("from_git", "cpu"), pytest.param("from_wheel", "cuda", marks=pytest.mark.cuda)],
)
def test_the_main_job_runs_outside_the_checkout(request, project, tmp_path, installed, target):
    """The cache is empty, so a TVM that needs the CUDA plugin builds it from the installed package."""
    site, model, data = request.getfixturevalue(installed), project / "model.onnx", project / "data.npy"
    stranger = {"cwd": tmp_path, "PYTHONPATH": site, "XDG_CACHE_HOME": tmp_path / "cache"}
    sample = np.load(data)[:1].astype("float32")
    np.save(tmp_path / "sample.npy", sample)

    options = "-o", "model.so", "--calib", data, "--target", target, "--report", "report.html"
    run(sys.executable, site / "bin/relayq", "compile", model, *options, **stranger)
    assert Path(run(sys.executable, "-c", CALL, **stranger).strip()).is_relative_to(site)

    (expected,) = run_onnxruntime(onnx.load(model), {"image": sample})
    assert relative_error(np.load(tmp_path / "result.npy"), expected) < 0.03
    assert "<style>" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_runtime_is_small_and_runs_a_module_in_a_fresh_environment(
    project, relayq_command, tmp_path, target
):
    relayq_command("compile", project / "model.onnx", "-o", tmp_path / "model.so", "--target", target)
    relayq_command("runtime", "--folder", tmp_path, *(["--cuda"] if target == "cuda" else []))
    venv.create(tmp_path / "venv")
    python, (wheel,) = tmp_path / "venv/bin/python", tmp_path.glob("*.whl")
    run(sys.executable, "-m", "pip", "--python", python, "install", "--quiet", wheel, cwd=tmp_path)
    assert sum(path.lstat().st_size for path in (tmp_path / "venv/lib").rglob("*")) < 100e6

    sample = np.load(project / "data.npy")[:1].astype("float32")
    np.save(tmp_path / "sample.npy", sample)
    assert Path(run(python, "-c", CALL, cwd=tmp_path).strip()).is_relative_to(tmp_path)
    (expected,) = run_onnxruntime(onnx.load(project / "model.onnx"), {"image": sample})
    assert relative_error(np.load(tmp_path / "result.npy"), expected) < 0.03
    refused = subprocess.run(
        [python, "-c", "import relayq; relayq.quantize"], cwd=tmp_path, capture_output=True
    )
    assert b"only runs modules" in refused.stderr
