import subprocess

import pytest

from runs import BUILD


@pytest.mark.parametrize("rounds", [1000, pytest.param(1_000_000, marks=pytest.mark.long)])
def test_no_mutation_of_a_message_a_delta_or_a_safetensors_file_trips_a_sanitizer(rounds):
    command = [BUILD / "cohort_fuzz", str(rounds), str(rounds)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=3600)
    assert result.returncode == 0, result.stdout + result.stderr
