import functools
import gc
import os
import signal

os.environ["TRANSFORMERS_VERBOSITY"] = "error"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["OMP_WAIT_POLICY"] = "passive"  # tests run side by side, so idle threads must not spin
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # scripts/gpu-check tests on GPUs
# PyTorch 2.11's flight recorder has a race between ranks that are threads of one process.
os.environ["TORCH_FR_BUFFER_SIZE"] = "0"
os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # each run would compile the package again

import pytest
import torch

from runs import PROGRAM, Project
from tiny_models import make_model


def pytest_configure():
    # Otherwise Gloo's thread preempts the one that woke it, and spins on the lock that this holds.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
    torch.set_num_threads(1)  # the models are tiny
    gc.disable()  # while the tests import their libraries


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="add the long tests")


def pytest_collection_modifyitems(config, items):
    def is_left_out(item):
        cuda_build = item.get_closest_marker("cuda_build")
        is_only_for_cuda = cuda_build and cuda_build.kwargs.get("only")
        return item.get_closest_marker("long") or (is_only_for_cuda and not config.option.markexpr)

    if config.getoption("--all"):
        os.environ["START_REWARD_PROCESSES"] = "1"
    else:
        items[:] = [item for item in items if not is_left_out(item)]


@pytest.fixture(autouse=True)
def freeze_garbage_collection():
    """A full collection takes half a second with these libraries, and trainers ask for several."""
    gc.freeze()
    gc.enable()
    yield
    gc.collect()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def baseline(tmp_path_factory, tiny_model):
    """Trains an untouched project with some overrides, once for all tests that compare with it."""

    @functools.cache
    def train(*overrides):
        return Project(tmp_path_factory.mktemp("baseline"), tiny_model).train(*overrides)

    return train


@pytest.fixture
def project(request, tmp_path, tiny_model):
    project = Project(tmp_path, tiny_model)
    if request.node.get_closest_marker("processes"):
        project.use_processes_of(PROGRAM)
    yield project
    for process in project.processes:  # those that a failed test has left
        process.kill()
