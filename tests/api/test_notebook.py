"""The notebook among the examples, in a real kernel and with the real model."""

import json

import pytest

from runs import PROGRAM, ROOT, TIMEOUT_S

CHECKS = """
assert 0 < scores[0] < scores[-1], scores
assert [run.metrics[-1]["step"] for run in branches] == [10, 10]
assert branches[0].metrics[-1]["grad_norm"] != runs[0].metrics[-1]["grad_norm"]
assert len(comparison.groups) == 2
assert reply["generated_text"] == "<answer>Lima</answer>", reply
"""


@pytest.mark.long
def test_the_tour_learns_its_task_and_compares_two_losses(tmp_path):
    from jupyter_client import KernelManager

    notebook = json.loads((ROOT / "examples/tour.ipynb").read_text())
    cells = ["".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code"]
    kernel = KernelManager(transport="ipc", ip=str(tmp_path / "k"))
    kernel.kernel_spec.argv[:] = [
        str(PROGRAM),
        "python",
        "-m",
        "ipykernel",
        "-f",
        "{connection_file}",
    ]
    kernel.start_kernel(cwd=tmp_path)
    client = kernel.client()
    try:
        client.wait_for_ready(TIMEOUT_S)
        for cell in [*cells, CHECKS]:
            reply = client.execute_interactive(cell, timeout=1800)["content"]
            assert reply["status"] == "ok", reply
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
