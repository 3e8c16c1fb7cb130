import pytest

from runs import PROGRAM, quick_python


@pytest.fixture(autouse=True)
def as_under_cohort_python(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name, value in (quick_python() | {"COHORT_PROGRAM": str(PROGRAM)}).items():
        monkeypatch.setenv(name, value)
