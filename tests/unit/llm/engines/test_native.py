"""The built-in engine, against plain transformers."""

import pytest
import torch

import tiny
from decoding import (
    PROMPTS,
    assert_greedy_output_equals_transformers,
    assert_logprobs_stay_right,
    request,
    weights_of,
)
from headrace import InputError, RunError
from headrace.config.llm import EngineArgs
from headrace.llm.engines.native.decoder import BatchedDecoder
from headrace.llm.engines.native.engine import NativeEngine
from headrace.llm.engines.native.fused_llama import FusedLlama
from headrace.llm.engines.protocol import StopConditions
from headrace.runtime.weights import Weights

ONE_FOR_EACH_DECODER = ["llama", "gpt2", "bloom-alibi"]


def engine_for(load_model, **options):
    return NativeEngine(load_model, StopConditions(frozenset()), EngineArgs(), **options)


@pytest.mark.parametrize("architecture", ONE_FOR_EACH_DECODER)
def test_greedy_output_equals_transformers(model_folder, architecture):
    assert_greedy_output_equals_transformers(model_folder, architecture)


@pytest.mark.parametrize("architecture", ONE_FOR_EACH_DECODER)
def test_logprobs_stay_right_as_requests_join_fork_and_leave(model_folder, architecture):
    assert_logprobs_stay_right(model_folder, architecture)


def test_a_late_short_request_overtakes_a_long_one(model_folder):
    engine = tiny.make_engine(model_folder(), stop=())
    engine.submit(0, request(samples=1, tokens=30))
    engine.step()
    engine.submit(1, request(samples=1, tokens=2))
    assert [number for number, _, _ in engine.step() + engine.step()] == [1]
    assert engine.busy


def test_a_groups_prompt_is_computed_once(model_folder):
    model, computed = tiny.load_model(model_folder()), []
    engine = engine_for(lambda: model)
    embedding = model.get_input_embeddings()
    embedding.register_forward_hook(lambda _, ids, __: computed.append(ids[0].numel()))
    tiny.generate(engine, [request(PROMPTS[3], samples=8, tokens=1)])
    assert computed == [len(PROMPTS[3])]


def test_the_memory_budget_holds_and_changes_no_token(model_folder):
    requests = [request(prompt, 6, 10, seed=n) for n, prompt in enumerate(PROMPTS * 2)]
    roomy = tiny.make_engine(model_folder())
    expected = tiny.generate(roomy, requests)
    budget = 170 * roomy.decoder.bytes_per_token
    assert roomy.decoder.cache_bytes > 3 * budget

    engine = tiny.make_engine(model_folder(), kv_cache_memory_bytes=budget)
    for number, asked in enumerate(requests):
        engine.submit(number, asked)
    tokens = {}
    while engine.busy:
        tokens |= {(number, index): done.tokens for number, index, done in engine.step()}
        assert engine.decoder.cache_bytes <= budget
    assert tokens == {
        (number, index): completion.tokens
        for number, group in enumerate(expected)
        for index, completion in enumerate(group)
    }


def test_a_request_that_can_never_fit_names_the_setting(model_folder):
    engine = tiny.make_engine(model_folder(), kv_cache_memory_bytes=1000)
    with pytest.raises(InputError, match=r"kv_cache_memory_bytes=\d+"):
        engine.submit(0, request())


def test_cancelling_leaves_the_other_requests_as_they_were(model_folder):
    engine = tiny.make_engine(model_folder(), stop=(), max_num_seqs=8)
    (expected,) = tiny.generate(engine, [request(seed=1)])
    for number in range(3):
        engine.submit(number, request(seed=number))
    engine.step()
    engine.cancel(0)
    engine.cancel(2)
    results = tiny.finish(engine)
    assert list(results) == [1]
    assert [sample.tokens for sample in results[1]] == [sample.tokens for sample in expected]


def test_stop_strings_span_tokens(model_folder):
    (free,) = tiny.generate(tiny.make_engine(model_folder(), stop=()), [request(samples=1)])
    string = tiny.make_tokenizer().decode(free[0].tokens[4:7])
    engine = tiny.make_engine(model_folder(), stop=(), strings=[string])
    ((stopped,),) = tiny.generate(engine, [request(samples=1)])
    assert (stopped.tokens, stopped.finish_reason) == (free[0].tokens[:7], "stop")


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "bloom-alibi"])
def test_weights_change_in_flight_and_tokens_carry_their_version(model_folder, architecture):
    engine = tiny.make_engine(model_folder(architecture), stop=())
    newer = tiny.perturbed(model_folder(architecture))
    engine.submit(0, request(tokens=6))
    engine.step()
    engine.step()
    engine.load_weights(weights_of(newer, 7))
    engine.submit(1, request(tokens=6))

    straddling, fresh = tiny.finish(engine).values()

    assert all(sample.versions == [0, 0, 7, 7, 7, 7] for sample in straddling)
    for completion in fresh:  # right only if the tied head changed too
        expected = tiny.naive_logprobs(newer, PROMPTS[0], completion.tokens, 1)
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.parametrize(
    ("spoil", "evidence"),
    [
        (lambda tensors: tensors[:-1], "model.norm.weight was not sent"),
        (lambda tensors: [*tensors, ("adapter.a", torch.ones(1))], "no place for adapter.a"),
        (lambda tensors: [(n, t * 2 if "up_proj" in n else t) for n, t in tensors], "up_proj"),
        (lambda tensors: None, "differs from the learner's"),
    ],
)
def test_a_sync_that_misses_anything_fails(model_folder, spoil, evidence):
    good = weights_of(tiny.perturbed(model_folder()), 1)
    with pytest.raises(RunError, match=evidence) as raised:
        tiny.make_engine(model_folder()).load_weights(
            Weights(1, spoil(good.tensors), good.dtype, good.fingerprint)
        )
    assert raised.value.failure.kind == "weight_sync"


def test_the_models_own_sampling_defaults_are_ignored(model_folder, tmp_path):
    model = tiny.load_model(model_folder())
    model.generation_config.update(do_sample=True, top_k=1, temperature=0.1, repetition_penalty=5.0)
    model.save_pretrained(tmp_path)
    results = [
        tiny.generate(tiny.make_engine(f), [request()]) for f in (model_folder(), str(tmp_path))
    ]
    assert results[0] == results[1]


def test_an_engine_beside_a_learner_holds_no_cache_while_it_idles(model_folder):
    def cache_bytes(**options):
        engine = engine_for(lambda: tiny.load_model(model_folder()), **options)
        assert len(tiny.generate(engine, [request()] * 2)) == 2
        return engine.decoder.cache_bytes

    assert cache_bytes(shares_device=True) == 0 < cache_bytes()


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_say_so(model_folder, temperature):
    model = tiny.load_model(model_folder())
    engine = engine_for(lambda: model)
    model.model.norm.weight[0] = torch.nan
    with pytest.raises(RunError) as raised:
        tiny.generate(engine, [request(temperature=temperature)])
    assert raised.value.failure.kind == "nonfinite"


def test_a_model_with_a_change_that_the_fused_step_lacks_runs_without_it(model_folder):
    def load():
        model = tiny.load_model(model_folder())
        model.model.layers[0].self_attn.register_forward_hook(lambda _, __, out: (2 * out[0], None))
        return model

    engine = engine_for(load)
    assert type(engine.decoder) is BatchedDecoder
    assert not isinstance(engine.decoder.body, FusedLlama)
    ((completion,),) = tiny.generate(engine, [request(samples=1)])
    expected = tiny.naive_logprobs(load(), PROMPTS[0], completion.tokens, 1)
    assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-3)
