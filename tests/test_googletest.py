"""The C++ tests, as parts of one run with the others."""

import os
import subprocess

import pytest

from runs import BUILD

SHARDS = 2


@pytest.mark.parametrize("shard", range(SHARDS))
def test_googletest(shard):
    sharding = {"GTEST_TOTAL_SHARDS": str(SHARDS), "GTEST_SHARD_INDEX": str(shard)}
    # PyTorch 2.11's flight recorder has a race between ranks that are threads of one process.
    variables = os.environ | sharding | {"TORCH_FR_BUFFER_SIZE": "0"}
    command = [BUILD / "cohort_tests", "--gtest_brief=1"]
    result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
