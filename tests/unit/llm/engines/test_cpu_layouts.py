"""The built-in engine's linear layers for each kind of CPU, whichever kind runs the test."""

import pytest
import torch
import torch.nn.functional as F

import tiny
from decoding import PROMPTS, request, weights_of
from headrace.config.llm import EngineArgs
from headrace.llm.engines.native import onednn
from headrace.llm.engines.native.buckets import Bucket
from headrace.llm.engines.native.engine import NativeEngine
from headrace.llm.engines.native.storage import LayerCache
from headrace.llm.engines.protocol import StopConditions
from headrace.llm.model import attention


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("is_blocked", [False, True])
@pytest.mark.usefixtures("two_threads")
def test_every_batch_size_has_the_new_weights(model_folder, monkeypatch, is_blocked):
    monkeypatch.setattr(onednn, "_has_blocked_layout", lambda: is_blocked)
    monkeypatch.setattr(onednn, "_SMALL_WEIGHT", 0)
    engine = tiny.make_engine(model_folder("qwen2"), stop=())
    engine.load_weights(weights_of(newer := tiny.perturbed(model_folder("qwen2")), 1))
    for rows in (3, 27, 32):
        asked = [request([*PROMPTS[0], 3 + row], 1, 3) for row in range(rows)]
        for one, (completion,) in zip(asked, tiny.generate(engine, asked), strict=True):
            expected = tiny.naive_logprobs(newer, one.prompt, completion.tokens, 1)
            assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.parametrize("plain_products", [False, True])
def test_bfloat16_differs_only_by_rounding(model_folder, monkeypatch, plain_products):
    monkeypatch.setattr(attention, "onednn_is_faster", lambda: plain_products)
    engine = tiny.make_engine(model_folder("qwen2"), stop=(), dtype=torch.bfloat16)
    model, asked = tiny.load_model(model_folder("qwen2")), [request(p, 3, 8) for p in PROMPTS]
    gaps = [
        tiny.naive_logprobs(model, one.prompt, completion.tokens, 1)
        - torch.tensor(completion.logprobs)
        for one, group in zip(asked, tiny.generate(engine, asked), strict=True)
        for completion in group
    ]
    assert not engine.notes
    assert torch.cat(gaps).abs().mean() < 0.05


@pytest.mark.parametrize("shared", [0, 20])
def test_a_large_bias_in_the_keys_survives_bfloat16(monkeypatch, shared):
    monkeypatch.setattr(attention, "onednn_is_faster", lambda: True)
    torch.manual_seed(0)
    q, (k, v) = torch.randn(1, 4, 64).bfloat16(), torch.randn(2, 2, 40, 64).bfloat16()
    q[..., 0] = k[..., 0] = 128
    prefix, own = torch.arange(40).tensor_split([shared])
    bucket = Bucket(
        own[None], torch.ones(1, 1, len(own), dtype=torch.bool), prefix if shared else None
    )
    actual = bucket.attend(q, LayerCache(k, v), attention.Options(0.125))
    expected = F.scaled_dot_product_attention(q.double().view(2, 2, 64), k.double(), v.double())
    assert (actual.view_as(expected) - expected).norm() < 0.01 * expected.norm()


def test_a_model_that_reads_a_weight_directly_keeps_its_plain_layers(model_folder, monkeypatch):
    def load():
        model = tiny.load_model(model_folder())
        mlp = model.model.layers[0].mlp
        mlp.forward = lambda x: x + mlp.up_proj.weight[0]
        return model

    monkeypatch.setattr(onednn, "_has_blocked_layout", lambda: True)
    engine = NativeEngine(load, StopConditions(frozenset()), EngineArgs())
    ((completion,),) = tiny.generate(engine, [request(samples=1)])
    expected = tiny.naive_logprobs(load(), PROMPTS[0], completion.tokens, 1)
    assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-3)
