"""The learner's linear layers on oneDNN."""

import copy
import os
from unittest import mock

import pytest
import torch
from torch import nn

from headrace.llm.learner import onednn
from headrace.llm.model import cpu_kernels


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("shape", [(1, 7, 128), (1, 128), (0, 128)])
@pytest.mark.parametrize("is_trained", [True, False])
@mock.patch.dict(os.environ)
def test_outputs_and_gradients_are_torchs_own(shape, is_trained):
    torch.manual_seed(0)
    plain = nn.Sequential(
        nn.Linear(128, 160), nn.ReLU(inplace=True), nn.Linear(160, 130, bias=False)
    )
    onednn.use_in(changed := copy.deepcopy(plain.requires_grad_(is_trained)))
    x, results = torch.randn(shape), []
    for model in (changed, plain):
        given = x.clone().requires_grad_()
        with torch.profiler.profile() as profile:
            (y := model(given)).sum().backward()
        used = any("mkldnn" in event.key for event in profile.key_averages())
        assert used == (model is changed and x.numel() > 0)
        results.append([y, given.grad, *(p.grad for p in model.parameters())])
    torch.testing.assert_close(*results)


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="this torch has no MKL")
@pytest.mark.parametrize("maker", ["AuthenticAMD", "GenuineIntel"])
@pytest.mark.parametrize("vectors", ["AVX2", "AVX512"])
def test_it_is_chosen_only_on_amd_with_avx512(maker, vectors, monkeypatch):
    monkeypatch.setattr(cpu_kernels, "read", lambda _: f"vendor_id : {maker}")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: vectors)
    is_chosen = cpu_kernels.onednn_is_faster.__wrapped__()  # without its cache
    assert is_chosen == ((maker, vectors) == ("AuthenticAMD", "AVX512"))
