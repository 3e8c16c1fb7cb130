"""FP8 linear layers against torchao's rowwise recipe, which it emulates on a CPU."""

import dataclasses
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from runs import run_in_one_process


@pytest.mark.parametrize("kernels", ["tuned", "reference"])
def test_output_and_gradients_are_torchaos(tmp_path, monkeypatch, kernels):
    monkeypatch.setattr(sys, "path", [*sys.path, f"{sys.prefix}/apart"])
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    generator = torch.Generator().manual_seed(0)

    def matrix(rows, columns):  # whose rows and columns need scales of their own
        scales = (torch.randn(shape, generator=generator).exp() for shape in [(rows, 1), columns])
        return (
            torch.randn(rows, columns, generator=generator) * next(scales) * next(scales)
        ).bfloat16()

    given = {"input": matrix(48, 64), "weight": matrix(80, 64), "output_grad": matrix(48, 80)}
    save_file(given, tmp_path / "in")
    result = run_in_one_process("probe", "fp8", kernels, tmp_path / "out", tmp_path / "in")
    assert result.returncode == 0, result.stderr

    def results_of(convert):
        layer = torch.nn.Linear(64, 80, bias=False)
        layer.weight.data = given["weight"].clone()
        layer, inputs = convert(layer), given["input"].clone().requires_grad_()
        output = layer(inputs)
        output.backward(given["output_grad"])
        return {"output": output, "input_grad": inputs.grad, "weight_grad": layer.weight.grad}

    recipe = dataclasses.replace(Float8LinearConfig.from_recipe_name("rowwise"), emulate=True)
    in_fp8 = results_of(lambda layer: convert_to_float8_training(layer, config=recipe))
    in_bf16 = results_of(lambda layer: layer)
    for name, ours in load_file(tmp_path / "out").items():
        # One bf16 rounding apart at most, where FP8's own error is several times that.
        torch.testing.assert_close(ours.bfloat16(), in_fp8[name], rtol=2**-7, atol=1e-4)
        assert (ours - in_bf16[name]).norm() > 0.02 * ours.norm()
