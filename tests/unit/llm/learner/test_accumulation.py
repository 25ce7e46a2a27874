"""Gradients that are added up in place."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from headrace.llm.learner import accumulation

VOCABULARY = 1000


def make_model(is_tied):
    torch.manual_seed(0)
    embedding, head = nn.Embedding(VOCABULARY, 8, 0), nn.Linear(8, VOCABULARY, bias=False)
    if is_tied:
        head.weight = embedding.weight
    return nn.Sequential(embedding, nn.Linear(8, 8), nn.ReLU(inplace=True), head)


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("recomputes", [True, False])
def test_the_sum_over_micro_batches_is_autograds_own(is_tied, recomputes):
    plain = make_model(is_tied)
    accumulation.use_in(changed := copy.deepcopy(plain))
    accumulation.use_in_embeddings(changed)
    for model in (changed, plain):
        for ids in ([[3, 0, 3, 7]], [[7, 9]], [[]]):
            x = torch.tensor(ids, dtype=torch.int64)
            y = checkpoint(model, x, use_reentrant=False) if recomputes else model(x)
            y.square().sum().backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (changed, plain)))


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("in_place", [True, False])
def test_a_later_micro_batch_allocates_nothing_of_a_weights_size(is_tied, in_place):
    model, x = make_model(is_tied), torch.tensor([3, 5])
    if in_place:
        accumulation.use_in(model)
        accumulation.use_in_embeddings(model)
    model(x).sum().backward()
    with torch.profiler.profile(profile_memory=True) as profile:
        model(x).sum().backward()
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert (largest < model[0].weight.nbytes) == in_place
