"""Which folder may include which, as docs/architecture.md lists it."""

import re

import pytest

from runs import ROOT

SOURCE = ROOT / "src"
USES = {
    "policy": set(),
    "comm": set(),
    "rollout": {"policy", "comm"},
    "learner": {"policy", "comm"},
    "cuda": {"policy", "comm"},
    "run": {"policy", "comm", "rollout", "learner"},
}
# The start of a library's includes, and the one folder that may have them.
OWNERS = {
    "hwy/": "policy",
    "zmq": "comm",
    "msgpack": "comm",
    "torch/csrc/distributed/c10d/ProcessGroupNCCL": "cuda",
    "ATen/cuda/": "cuda",
    "c10/cuda/": "cuda",
    "cuda_": "cuda",
    "nccl.h": "cuda",
    "CLI/": "run",
    "spdlog/": "run",
    "yaml-cpp/": "run",
}


def may_include(folder, header):
    first = header.split("/")[0]
    if first in (".", ".."):
        return False
    if first in USES:
        return first in {folder, *USES[folder]}
    return all(owner == folder for start, owner in OWNERS.items() if header.startswith(start))


def test_every_folder_has_a_rule():
    assert {path.name for path in SOURCE.iterdir()} == set(USES)


@pytest.mark.parametrize("folder", USES)
def test_a_folder_includes_only_what_it_may(folder):
    includes = [
        (str(file.relative_to(ROOT)), header)
        for file in (SOURCE / folder).rglob("*.*")
        for header in re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', file.read_text(), re.MULTILINE)
    ]
    assert includes
    assert [(file, header) for file, header in includes if not may_include(folder, header)] == []


@pytest.mark.parametrize("header", ["learner/loss.h", "../learner/loss.h", "zmq.hpp"])
def test_the_rule_refuses(header):
    assert not may_include("rollout", header)
