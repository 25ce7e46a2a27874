"""The built-in engine's cache: what it reuses, what it holds, and that it changes no logprob."""

import pytest

import tiny
from decoding import assert_episodes_stay_right, request, weights_of
from headrace.config.llm import EngineArgs
from headrace.llm.engines.native import engine as native
from headrace.llm.engines.native import paged_attention
from headrace.llm.engines.protocol import StopConditions

BOTH_KINDS = pytest.mark.parametrize("architecture", ["llama", "qwen3.5-hybrid"])
SYSTEM = [1, *range(3, 40), *range(39, 2, -1)]


def counting_engine(folder, **args):
    """Return an engine, and a list that gets the number of tokens in each of its passes."""
    model, computed = tiny.load_model(folder), []
    engine = native.NativeEngine(lambda: model, StopConditions(frozenset()), EngineArgs(**args))
    embedding = model.get_input_embeddings()
    embedding.register_forward_hook(lambda _, ids, __: computed.append(ids[0].numel()))
    return engine, computed


def run_episode(engine, turns, *, forgets=0):
    context = SYSTEM
    for turn in range(turns):
        ((reply,),) = tiny.generate(engine, [request(context, 1, 6, seed=turn)])
        last = context
        context = context[: len(context) - forgets] + [2] * forgets + reply.tokens + [5] * 14
    return last, reply


@pytest.mark.parametrize("is_tight", [False, True])
@pytest.mark.parametrize("architecture", ["llama", "gpt-oss-sinks", "qwen3.5-hybrid"])
def test_reuse_eviction_and_preemption_change_no_logprob(
    model_folder, monkeypatch, architecture, is_tight
):
    folder, args = model_folder(architecture), {}
    tuning = paged_attention.Tuning(queries=16, overhead=500, gathered=10_000)
    monkeypatch.setattr(paged_attention, "ON_A_CPU", tuning)
    if is_tight:
        monkeypatch.setattr(native, "_CPU_CHUNK", 23)
        args = {"kv_cache_memory_bytes": 210 * 512}
    engine = tiny.make_engine(folder, **args)
    ended = assert_episodes_stay_right(engine, tiny.load_model(folder), seed=is_tight)
    assert sum(c.cached_tokens for _, c in ended) > sum(len(r.prompt) for r, _ in ended) / 3
    assert engine.decoder.cache_bytes <= args.get("kv_cache_memory_bytes", 1e9)


@BOTH_KINDS
def test_a_turn_computes_only_its_new_tokens(model_folder, architecture):
    engine, computed = counting_engine(model_folder(architecture))
    context, reply = run_episode(engine, 20)
    assert sum(computed) == len(context) + len(reply.tokens) - 1
    assert reply.cached_tokens == len(context) - 15


@pytest.mark.parametrize(("architecture", "times"), [("llama", 1.4), ("qwen3.5-hybrid", 2.4)])
def test_a_template_that_rewrites_the_last_turn_costs_no_more_with_each_turn(
    model_folder, architecture, times
):
    engine, computed = counting_engine(model_folder(architecture))
    context, _ = run_episode(engine, 20, forgets=2)
    assert sum(computed) < times * len(context)


@BOTH_KINDS
def test_requests_that_arrive_together_share_their_system_prompt_and_their_question(
    model_folder, architecture
):
    engine, computed = counting_engine(model_folder(architecture))
    prompts = [SYSTEM + [question] * 30 for question in (3, 4, 5) for _ in range(4)]
    tiny.generate(engine, [request(prompt, 1, 1) for prompt in prompts])
    assert sum(computed) == len(SYSTEM) + 3 * 29 + len(prompts)  # each has its own last token


@BOTH_KINDS
def test_new_weights_never_read_what_older_ones_computed(model_folder, monkeypatch, architecture):
    monkeypatch.setattr(native, "_CPU_CHUNK", 100)
    engine = tiny.make_engine(model_folder(architecture), stop=())
    engine.submit(0, request(SYSTEM, 1, 5))
    engine.step()
    engine.submit(1, request(halfway := SYSTEM * 4, 1, 3))
    engine.step()
    engine.load_weights(weights_of(newer := tiny.perturbed(model_folder(architecture)), 1))
    (straddling,), (restarted,) = tiny.finish(engine).values()
    next_turn = SYSTEM + straddling.tokens
    ((fresh,),) = tiny.generate(engine, [request(next_turn, 1, 3)])
    assert straddling.versions == [0, 0, 1, 1, 1]
    for prompt, completion in [(halfway, restarted), (next_turn, fresh)]:
        expected = tiny.naive_logprobs(newer, prompt, completion.tokens, 1)
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-3)


def test_a_long_prompt_comes_in_chunks_while_others_decode(model_folder):
    engine, computed = counting_engine(model_folder("long-llama"))
    engine.submit(0, request(samples=1, tokens=3))
    engine.step()
    engine.submit(1, request(SYSTEM * 30, samples=1, tokens=1))
    assert [number for number, _, _ in engine.step() + engine.step()] == [0]
    tiny.finish(engine)
    assert max(computed) == 513


def test_memory_follows_the_real_lengths(model_folder):
    size = tiny.make_engine(model_folder()).decoder.bytes_per_token
    engine = tiny.make_engine(model_folder(), stop=(), kv_cache_memory_bytes=2000 * size)
    for number in range(40):
        engine.submit(number, request([1, number], samples=1, tokens=500))
    engine.step()
    assert len(engine.running()) == 40
    assert engine.decoder.cache_bytes < 200 * size


@pytest.mark.parametrize("architecture", ["llama", "qwen3.5-hybrid", "bloom-alibi"])
def test_a_full_cache_preempts_and_gives_the_same_tokens(model_folder, architecture):
    requests = [request([1, 3 + number], 2, 60, seed=number) for number in range(3)]
    roomy, needed = counting_engine(model_folder(architecture))
    budget = 130 * roomy.decoder.bytes_per_token + 12 * roomy.decoder.bytes_per_state
    tight, computed = counting_engine(model_folder(architecture), kv_cache_memory_bytes=budget)
    expected, actual = (
        [[completion.tokens for completion in group] for group in tiny.generate(engine, requests)]
        for engine in (roomy, tight)
    )
    assert actual == expected
    assert sum(needed) < sum(computed) < 2 * sum(needed)
