"""Attention over a shared prompt makes no mask or copy that it does not need."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import tiny
from gradients import (
    gradient_of,
    random_group,
)
from headrace.llm.learner import cpu_head
from headrace.llm.model import logprobs


@pytest.fixture
def attention_calls(monkeypatch):
    calls, real = [], F.scaled_dot_product_attention

    def recorded(q, k, v, mask=None, **options):
        calls.append({"q": q, "k": k, "mask": mask, **options})
        return real(q, k, v, mask, **options)

    def start():
        monkeypatch.setattr(F, "scaled_dot_product_attention", recorded)
        return calls

    return start


@pytest.mark.parametrize("lengths", [[300], [300, 290]], ids=["alone", "after a shared prompt"])
def test_a_lone_sequence_has_no_mask_and_no_copied_keys(
    model_folder, data, attention_calls, lengths
):
    model = tiny.load_model(model_folder())
    group, learner = (
        random_group(model, 100, lengths),
        tiny.make_learner(model_folder(), data, micro_batch_tokens=128),
    )
    learner.prepare([group])
    calls = attention_calls()
    learner.accumulate_gradient()
    assert len(calls) == model.config.num_hidden_layers * (2 * len(lengths) - 1)
    assert all(call["is_causal"] and call["mask"] is None for call in calls)
    assert {call["k"].shape[1] for call in calls} == {model.config.num_key_value_heads}
    torch.testing.assert_close(gradient_of(learner.model), gradient_of(model), atol=1e-5, rtol=1e-3)


def test_masks_are_aligned_and_a_window_leaves_out_the_keys_behind_it(
    model_folder, data, attention_calls
):
    folder = model_folder("mistral-sliding")
    model, learner = tiny.load_model(folder), tiny.make_learner(folder, data)
    learner.prepare([random_group(model, 401, [37, 11])])
    calls = attention_calls()
    learner.accumulate_gradient()
    assert calls
    assert all(call["mask"].stride(-2) % 8 == 0 for call in calls)
    assert max(call["k"].shape[2] for call in calls) < 128 + model.config.sliding_window
    torch.testing.assert_close(gradient_of(learner.model), gradient_of(model), atol=1e-5, rtol=1e-3)


def test_chunks_of_logits_neither_wait_for_the_device_nor_cast_the_head_again(
    model_folder, data, monkeypatch
):
    monkeypatch.setattr(logprobs, "LOGITS_AT_ONCE", 7 * len(tiny.VOCABULARY))
    monkeypatch.setattr(cpu_head, "suits", lambda *_: False)  # as on a GPU
    learner = tiny.make_learner(model_folder("qwen2"), data, dtype="bfloat16")
    learner.prepare([random_group(tiny.load_model(model_folder("qwen2")), 5, [30, 30])])
    head, seen = learner.model.lm_head.weight, []

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            is_head = arguments and arguments[0] is head
            seen.append(("head " if is_head else "") + function.overloadpacket.__name__)
            return function(*arguments, **options or {})

    with Recording():
        learner.accumulate_gradient()
    assert seen.count("_log_softmax") > 10
    assert seen.count("head _to_copy") == 1
    assert not {"nonzero", "_unique2"} & set(seen)
