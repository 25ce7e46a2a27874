"""Drawing tokens from logits."""

from collections import Counter

import numpy as np
import pytest
import torch

from headrace.llm.engines.native.sampling import TokenSampler
from headrace.llm.types import Sampling


def drawn(logits, samplings, draws):
    sampler = TokenSampler(samplings, np.array([draws]), logits.device)
    sampler(logits)
    return [[steps[0] for steps in rows] for rows in sampler.drawn()]


@pytest.mark.parametrize(
    ("size", "ids"), [(6, [1, 3, 4]), (512, [0, 255, 256]), (700, [3, 600, 699])]
)
def test_draws_follow_the_tempered_distribution_and_skip_impossible_tokens(size, ids):
    p = torch.zeros(1, size)
    p[0, ids] = torch.tensor([0.1, 0.2, 0.7])
    draws = [n / 1000 for n in range(1000)] + [1 - 2**-53]
    (tokens,), (logprobs,), (entropy,) = drawn(p.log() * 2, [Sampling(2.0)], [draws])
    assert entropy == pytest.approx(0.8018, abs=1e-4)
    assert Counter(tokens) == pytest.approx(dict(zip(ids, [100, 200, 700], strict=True)), abs=2)
    assert logprobs == pytest.approx(p[0, tokens].log().tolist(), abs=1e-5)


def test_a_draw_is_the_inverse_of_the_whole_cumulative_distribution():
    logits = torch.randn(4, 5000, generator=torch.Generator().manual_seed(0)) * 3
    draws = np.random.default_rng(0).random((4, 50))
    expected = torch.searchsorted(logits.double().softmax(-1).cumsum(-1), torch.tensor(1 - draws))
    assert drawn(logits, [Sampling(1.0)] * 4, draws)[0] == expected.tolist()


def test_each_row_keeps_its_own_settings():
    logits = torch.tensor([[0.2, 0.5, 0.3], [0.2, 0.5, 0.3], [0.6, 0.1, 0.3]]).log()
    samplings = [Sampling(0), Sampling(1.0), Sampling(0)]
    assert drawn(logits, samplings, [[0.0]] * 3)[0] == [[1], [2], [0]]


def test_a_running_sum_that_rises_at_a_dropped_token_does_not_draw_it(monkeypatch):
    def cumsum(p, dim):
        return torch.cumsum(p, dim) + (p == 0) * 2**-23

    monkeypatch.setattr(torch.Tensor, "cumsum", cumsum)
    logits = torch.tensor([[0.5, 1e-9, 0.5]]).log()
    tokens, logprobs, _ = drawn(logits, [Sampling(1.0, top_k=2)], [[0.5 - 2**-24, 0.0]])
    assert (tokens, logprobs) == ([[2, 2]], [pytest.approx([-0.6931] * 2, abs=1e-4)])
