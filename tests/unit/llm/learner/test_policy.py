"""The learner's logprobs and its learning rate."""

import pytest
import torch

from headrace.config.learner import LearnerConfig
from headrace.llm.model import logprobs
from headrace.llm.model.logprobs import scores
from headrace.llm.types import Sampling


@pytest.mark.parametrize(
    ("sampling", "kept"), [(Sampling(1, 0.75), 2), (Sampling(1, 1, 3), 3), (Sampling(1, 0.6, 2), 1)]
)
def test_top_p_and_top_k_renormalise_the_logprob_and_its_gradient(sampling, kept):
    p = torch.tensor([0.5, 0.3, 0.15, 0.05])
    logits, zero = p.log()[None].requires_grad_(), torch.tensor([0])
    logprob, _ = scores(logits, zero, zero, sampling)
    logprob.backward()
    q = p * (torch.arange(4) < kept) / p[:kept].sum()
    assert logprob.exp().item() == pytest.approx(q[0].item())
    assert logits.grad[0].tolist() == pytest.approx((torch.eye(4)[0] - q).tolist(), abs=1e-6)


def test_a_gpu_takes_larger_chunks_of_logits_unless_the_budget_is_small():
    rows = [logprobs.rows_at_once(151_936, budget, on_cpu=False) for budget in (8192, 512)]
    assert rows == [1766, 256]


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25, 0.25]),
        ("cosine", [0.5, 1, 1, 0.8536, 0.5, 0.1464, 0.1464]),
    ],
)
def test_learning_rates(schedule, expected):
    settings = LearnerConfig(lr=1, warmup_steps=2, lr_schedule=schedule)
    assert [settings.lr_at(step, 6) for step in range(1, 8)] == pytest.approx(expected, abs=1e-4)
