"""What the build and the launcher tell a user. scripts/check-install makes whole installs."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch

from cohort.errors import EXTRAS, describe
from cohort.pytorch import find_pytorch
from runs import BUILD, ROOT, TIMEOUT_S

PREFIX = Path(sys.prefix)


def call(*command, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=TIMEOUT_S
    )


def fake_pytorch(folder, version, cuda=None):
    """The real libraries, under another version."""
    (folder / "torch").mkdir(parents=True)
    (folder / "torch/__init__.py").touch()
    (folder / "torch/version.py").write_text(f"__version__ = {version!r}\ncuda = {cuda!r}")
    (folder / "torch/lib").mkdir()
    (folder / "torch/lib/libtorch_cpu.so").symlink_to(PREFIX / "lib/libtorch_cpu.so")
    return folder


@pytest.fixture
def configure(tmp_path):
    def run(*options, **variables):
        defaults = {"CXX": PREFIX / "bin/x86_64-conda-linux-gnu-g++", "COHORT_BUILD": ""}
        result = call(
            *(PREFIX / "bin/cmake", "-S", ROOT, "-B", tmp_path / "build", "-G", "Ninja", *options),
            f"-DCMAKE_MAKE_PROGRAM={PREFIX}/bin/ninja",
            f"-DCMAKE_PREFIX_PATH={PREFIX}",
            f"-DPython3_EXECUTABLE={sys.executable}",
            **defaults | variables,
        )
        return result.returncode, " ".join((result.stdout + result.stderr).split())

    return run


@pytest.mark.long
def test_missing_libraries_are_named_together_with_the_commands(configure):
    status, text = configure(*(f"-DCMAKE_DISABLE_FIND_PACKAGE_{n}=ON" for n in ("hwy", "spdlog")))
    assert status == 1 and "hwy 1.0.3, spdlog 1.10." in text
    assert "sudo apt install g++ " in text and "conda install -c conda-forge cxx-compiler " in text


@pytest.mark.long
def test_a_missing_compiler_gives_the_commands(configure):
    status, text = configure(CXX="/nowhere/g++")
    assert status == 1 and "needs a C++ compiler" in text and "sudo apt install g++ " in text


@pytest.mark.long
def test_no_step_reads_the_linkers_list_of_inputs_which_breaks_at_spaces(configure, tmp_path):
    assert configure(COHORT_BUILD="cpu")[0] == 0
    assert "--dependency-file" not in (tmp_path / "build/build.ninja").read_text()


@pytest.mark.long
def test_an_old_pytorch_is_refused(configure, tmp_path):
    status, text = configure(PYTHONPATH=fake_pytorch(tmp_path / "site", "2.9.1+cpu"))
    assert status == 1 and "needs PyTorch 2.10 or later" in text


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "status", "words"),
    [("", 0, "built for CPUs only, as"), ("cuda", 1, "COHORT_BUILD is cuda, but")],
)
def test_without_a_toolkit_that_fits(configure, tmp_path, kind, status, words):
    site = fake_pytorch(tmp_path / "site", "2.14.1+cu990", cuda="99.0")
    result = configure(PYTHONPATH=site, COHORT_BUILD=kind)
    assert result[0] == status and words in result[1]


@pytest.fixture
def launch(tmp_path):
    """Lays the package out as pip does, around this build's program."""
    package = shutil.copytree(ROOT / "python/cohort", tmp_path / "site/cohort")
    (package / "program").mkdir()
    (package / "program/cohort").symlink_to(BUILD / "cohort")
    (package / "program/torch_flavour").write_text(find_pytorch().flavour)
    (package / "program/why_no_cuda").write_text("no CUDA toolkit was found")
    start = [sys.executable, "-c", "import cohort.launcher; cohort.launcher.main()"]
    return lambda *arguments, **more: call(*start, *arguments, PYTHONPATH=package.parent, **more)


def test_the_launcher_tells_of_a_build_without_cuda(launch):
    result = launch("--version")
    assert result.returncode == 0 and "Instruction sets" in result.stdout
    assert "for CPUs only, as no CUDA toolkit was found." in result.stderr


@pytest.mark.parametrize(("version", "cuda"), [("2.99.0", None), (torch.__version__, "2.99.0")])
def test_the_launcher_refuses_another_pytorch(launch, tmp_path, version, cuda):
    fake_pytorch(tmp_path / "site", version, cuda)
    result = launch("--version")
    assert result.returncode == 2 and result.stderr.count("\n") == 1
    assert f"built for PyTorch {torch.__version__}" in result.stderr and "2.99.0" in result.stderr


def test_a_missing_package_of_each_extra_is_named_with_that_extra():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"] == {extra: [spec] for extra, spec in EXTRAS.values()}
    text = describe(ModuleNotFoundError("No module named 'mlflow.x'", name="mlflow.x"))
    assert "extra [mlflow]" in text and text.endswith("pip install 'mlflow-skinny>=3'")


def test_python_gets_the_users_library_path_and_the_installed_package(launch, tmp_path):
    shown = "import os; print(os.environ['LD_LIBRARY_PATH'])"
    (tmp_path / "site/cohort/init.py").write_text(shown)
    assert launch("init", tmp_path / "new", LD_LIBRARY_PATH="/mine").stdout == "/mine\n"
