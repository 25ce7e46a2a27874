"""A prefix that several groups share, such as a long system prompt."""

import pytest
import torch

import tiny
from gradients import gradient_of, naive_gradient
from headrace.llm.types import Completion

SYSTEM, OTHER = [1, *range(3, 40)] * 8, [1, *range(39, 2, -1)] * 8


def groups_after(prompts, length):
    generator = torch.Generator().manual_seed(0)

    def completion(first):
        tokens = [first, *torch.randint(3, 40, (length - 1,), generator=generator).tolist()]
        return Completion(tokens, [-4.0] * length, [0] * length)

    return [tiny.as_group(p, list(map(completion, (3, 4, 5))), [1.0, -0.5, 0.7]) for p in prompts]


@pytest.mark.parametrize(("length", "budget"), [(10, 380), (60, 256)], ids=["small", "large"])
@pytest.mark.parametrize("architecture", ["llama", "qwen3.5-hybrid"])
def test_each_system_prompt_is_computed_once(model_folder, data, architecture, length, budget):
    prompts = [system + [question] * 9 for question in (5, 6, 7) for system in (SYSTEM, OTHER)]
    groups, folder = groups_after([*prompts, [1, 9]], length), model_folder(architecture)
    learner = tiny.make_learner(folder, data, micro_batch_tokens=budget, max_importance_weight=1.3)
    learner.prepare(groups)
    computed = learner.accumulate_gradient()["computed"]
    expected = naive_gradient(tiny.load_model(folder), groups, 1)
    assert (gradient_of(learner.model) - expected).norm() < 1e-4 * expected.norm()
    assert computed < 2 * len(SYSTEM) + len(groups) * 3 * (9 + length)
