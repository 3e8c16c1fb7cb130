import pytest
import torch

from null_runs import put_on_null_driver


@pytest.fixture
def gpu(project):
    if not torch.version.cuda:
        pytest.skip("the null driver needs the CUDA build")
    return put_on_null_driver(project)
