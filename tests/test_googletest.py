"""The C++ tests, as parts of one run with the others."""

import os
import subprocess

import pytest

from runs import BUILD

SHARDS = 2


@pytest.mark.parametrize("shard", range(SHARDS))
def test_googletest(shard):
    sharding = {"GTEST_TOTAL_SHARDS": str(SHARDS), "GTEST_SHARD_INDEX": str(shard)}
    command = [BUILD / "cohort_tests", "--gtest_brief=1"]
    result = subprocess.run(
        command, env=os.environ | sharding, capture_output=True, text=True, timeout=900
    )
    assert result.returncode == 0, result.stdout + result.stderr
