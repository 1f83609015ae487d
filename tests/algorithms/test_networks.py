"""OneDnnLinear behaves as nn.Linear does. oneDNN runs on any CPU, so these tests pretend to have AVX-512."""

import pytest
import torch
import torch.nn.functional as F
from helpers import make_agent
from torch.testing import assert_close

import raa_td3_continuous as raa


@pytest.fixture(autouse=True)
def report_avx512(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")


@pytest.mark.parametrize("shape", [(1, 40), (9, 40), (40,), (2, 3, 40)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_inference_matches_nn_linear_and_uses_onednn_for_float32_batches(shape, dtype, monkeypatch):
    conversions = []
    to_mkldnn = torch.Tensor.to_mkldnn
    monkeypatch.setattr(torch.Tensor, "to_mkldnn", lambda x: conversions.append(x) or to_mkldnn(x))
    layer = raa.OneDnnLinear(40, 30, dtype=dtype)
    x = torch.randn(shape, dtype=dtype)
    with torch.no_grad():
        assert_close(layer(x), F.linear(x, layer.weight, layer.bias))
    assert len(conversions) == (shape == (9, 40) and dtype == torch.float32)


@pytest.mark.parametrize("is_grad_enabled", [True, False])
def test_vmap_over_the_critics_matches_a_loop(is_grad_enabled):
    critics = list(make_agent(raa).critic)
    parameters, _ = torch.func.stack_module_state(critics)
    x = torch.randn(9, 4)
    with torch.set_grad_enabled(is_grad_enabled):
        values = torch.func.vmap(lambda weights: torch.func.functional_call(critics[0], weights, x))(parameters)
        assert_close(values, torch.stack([critic(x) for critic in critics]))


def test_gradient_penalty_matches_its_closed_form():
    layer = raa.OneDnnLinear(4, 1)
    x = torch.randn(9, 4, requires_grad=True)
    (gradient,) = torch.autograd.grad(layer(x).sum(), x, create_graph=True)
    gradient.square().sum().backward()
    assert_close(layer.weight.grad, 2 * 9 * layer.weight.detach())
