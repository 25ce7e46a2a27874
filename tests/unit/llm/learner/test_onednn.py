"""The learner's linear layers on oneDNN."""

import copy

import pytest
import torch
from torch import nn

from headrace.llm.learner import onednn


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("shape", [(1, 7, 128), (1, 128), (0, 128)])
@pytest.mark.parametrize("is_trained", [True, False])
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
