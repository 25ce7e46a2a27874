"""The decode path for GPUs, with CUDA graphs imitated on a CPU."""

import ctypes

import pytest
import torch

import fake_graphs
import tiny
from decoding import PROMPTS, assert_episodes_stay_right, request
from headrace.config.llm import EngineArgs
from headrace.llm.engines.native import graphs
from headrace.llm.engines.native.engine import NativeEngine
from headrace.llm.engines.protocol import StopConditions


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(graphs, "_SHORTEST_TABLE", 32)
    with fake_graphs.installed():
        yield


@pytest.mark.parametrize("architecture", ["llama", "gemma2-softcap", "qwen3.5-hybrid"])
def test_replayed_steps_give_the_right_logprobs(model_folder, architecture):
    engine = tiny.make_engine(
        model_folder(architecture), stop=(2, 3), kv_cache_memory_bytes=300_000
    )
    assert not engine.notes
    before = fake_graphs.Graph.replays
    assert_episodes_stay_right(engine, tiny.load_model(model_folder(architecture)), 2, 40)
    assert fake_graphs.Graph.replays > before + 50


def test_the_host_reads_tokens_once_in_eight_steps(model_folder, monkeypatch):
    engine, reads = tiny.make_engine(model_folder(), stop=()), []
    engine.submit(0, request(samples=4, tokens=17))
    engine.step()
    for name in ("tolist", "item", "__bool__", "numpy"):
        read = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda x, read=read: reads.append(x) or read(x))
    assert [len(engine.step()), len(engine.step())] == [0, 4]
    assert [tensor.shape[:2] for tensor in reads] == [(4, 8)] * 6  # tokens, logprobs and entropies


def reads_a_value(_, inputs):
    bool(inputs[0].sum() > 0)


def copies_outside_the_graph(_, inputs):
    """Like a kernel on another stream, this is not recorded, and so not replayed."""
    copy = torch.empty_like(inputs[0])
    ctypes.memmove(copy.data_ptr(), inputs[0].data_ptr(), copy.nbytes)
    return (copy,)


@pytest.mark.parametrize(
    ("hook", "reason"),
    [(reads_a_value, "a synchronizing"), (copies_outside_the_graph, "changes its logits")],
)
def test_a_model_that_cannot_be_replayed_runs_eagerly_and_advises_vllm(model_folder, hook, reason):
    model = tiny.load_model(model_folder("granite"))
    model.model.layers[0].mlp.register_forward_pre_hook(hook)
    engine = NativeEngine(lambda: model, StopConditions(frozenset()), EngineArgs())
    (note,) = engine.notes
    assert reason in note
    assert "llm.engine=vllm" in note
    before = fake_graphs.Graph.replays
    assert len(tiny.generate(engine, [request()])[0]) == 4
    assert fake_graphs.Graph.replays == before


def test_a_capture_that_fails_later_loses_no_token(model_folder, monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    engine, model = tiny.make_engine(model_folder()), tiny.load_model(model_folder())
    monkeypatch.setattr(graphs, "_capture", out_of_memory)
    results = tiny.generate(engine, [request(p, 1, 20, temperature=0) for p in PROMPTS])
    assert [one.tokens for (one,) in results] == [tiny.greedy(model, p, 20) for p in PROMPTS]
