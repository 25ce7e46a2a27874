"""What every engine must do. `make test-vllm` runs this against vLLM."""

import dataclasses
from contextlib import closing

import pytest
import torch

import tiny
from headrace import RunError, Trainer
from headrace.llm.learner.learner import LLMLearner
from headrace.llm.model.logprobs import log_distribution
from headrace.llm.types import Request, Sampling
from headrace.workloads import workload_of
from paths import SUPPORT

PROMPT = [1, *range(3, 40)] * 4  # longer than one of vLLM's blocks, so that its prefix is cached
TEMPERATURE = 0.7


@pytest.fixture(scope="module", params=["native", pytest.param("vllm", marks=pytest.mark.vllm)])
def settings(request, model_folder, data):
    def make(**changes):
        llm = {"engine": request.param, "temperature": TEMPERATURE} | changes.pop("llm", {})
        return tiny.make_config(model_folder("wide-llama"), data, llm=llm, **changes)

    return make


class Pair:
    """An engine, and a learner whose weights change at random from each version to the next."""

    def __init__(self, config, engine):
        self.engine, self.learner = engine, LLMLearner(config.llm, config.learner)
        self.version = 0
        engine.load_weights(self.learner.weights(engine.dtype))

    def next_weights(self):
        self.version += 1
        with torch.no_grad():
            for parameter in self.learner.model.parameters():
                parameter += 0.02 * torch.randn_like(parameter)
        weights = self.learner.weights(self.engine.dtype, force=True)
        return dataclasses.replace(weights, version=self.version)

    def reference(self, folder):
        model = tiny.load_model(folder)
        model.load_state_dict(self.learner.model.state_dict())
        return model

    def gap(self, completion, folder):
        expected = tiny.naive_logprobs(
            self.reference(folder), PROMPT, completion.tokens, TEMPERATURE
        )
        return (torch.tensor(completion.logprobs) - expected).abs()


@pytest.fixture(scope="module")
def pair(settings):
    config = settings(llm={"max_new_tokens": 400, "stop": ["77"]})
    with closing(workload_of(config).rollout_factory()()) as rollout:
        torch.manual_seed(0)
        yield Pair(config, rollout.engine)


@pytest.fixture
def folder(model_folder):
    return model_folder("wide-llama")


def ask(pair, samples=4, tokens=12, temperature=TEMPERATURE, seed=0):
    request = Request(PROMPT, samples, tokens, temperature, (seed,))
    return tiny.generate(pair.engine, [request])[0]


def test_greedy_output_equals_transformers(pair, folder):
    (completion,) = ask(pair, 1, temperature=0)
    assert completion.tokens == tiny.greedy(pair.reference(folder), PROMPT, len(completion.tokens))


def test_completions_end_at_the_end_token_a_stop_string_or_the_limit(pair):
    seven = tiny.VOCABULARY.index("7")
    endings = set()
    for completion in ask(pair, 64, 60, temperature=2):
        tokens = completion.tokens
        assert len(tokens) == len(completion.logprobs) == len(completion.versions)
        assert tiny.EOS not in tokens[:-1]
        ending = (
            "token" if tokens[-1] == tiny.EOS else "string" if tokens[-2:] == [seven] * 2 else 60
        )
        assert completion.finish_reason == ("length" if ending == len(tokens) else "stop")
        endings.add(ending)
    assert {"token", 60} <= endings


def test_top_p_and_top_k_give_the_learners_logprobs(pair, folder):
    request = Request(PROMPT, 4, 12, TEMPERATURE, (0,), top_p=0.8, top_k=5)
    model, cut = pair.reference(folder), Sampling(TEMPERATURE, 0.8, 5)
    for completion in tiny.generate(pair.engine, [request])[0]:
        logits = model(torch.tensor([PROMPT + completion.tokens])).logits[0, len(PROMPT) - 1 : -1]
        log_p, dropped = log_distribution(logits, cut)
        chosen = range(len(logits)), completion.tokens
        assert not dropped[chosen].any()
        assert completion.logprobs == pytest.approx(log_p[chosen].tolist(), abs=1e-3)


def test_a_seed_repeats_and_its_samples_differ(pair):
    first, again = ([sample.tokens for sample in ask(pair)] for _ in range(2))
    assert first == again
    assert len(set(map(tuple, first))) > 1


def test_every_update_reaches_the_tied_head_and_leaves_no_stale_prefix(pair, folder):
    for _ in range(3):
        pair.engine.load_weights(pair.next_weights())
        for completion in ask(pair):
            assert set(completion.versions) == {pair.version}
            assert pair.gap(completion, folder).max() < 1e-3


def test_a_later_turn_finds_its_history_in_the_cache_until_the_weights_change(pair):
    def turn(prompt):
        return tiny.generate(pair.engine, [Request(prompt, 1, 20, TEMPERATURE, (0,))])[0][0]

    first = turn(history := [*range(39, 2, -1)] * 7)  # vLLM caches whole blocks, of 128 here
    history += first.tokens
    assert first.cached_tokens == 0
    assert len(history) - 128 <= turn([*history, 5, 6]).cached_tokens < len(history)
    pair.engine.load_weights(pair.next_weights())
    assert turn([*history, 5, 6]).cached_tokens == 0


def test_an_update_during_generation_marks_each_tokens_version(pair, folder):
    engine, old, before = pair.engine, pair.version, pair.reference(folder)
    weights = pair.next_weights()
    weights = dataclasses.replace(weights, tensors=list(weights.tensors))
    engine.submit(1, Request(PROMPT, 8, 240, TEMPERATURE, (1,)))
    engine.submit(0, Request(PROMPT, 1, 2, TEMPERATURE, (1,)))
    ended = []
    while not any(request == 0 for request, _, _ in ended):
        ended += engine.step()
    engine.load_weights(weights)
    spanning = [sample for sample in tiny.finish(engine)[1] if len(set(sample.versions)) == 2]
    assert spanning
    for completion in spanning:
        cut = completion.versions.index(old + 1)
        assert completion.versions == [old] * cut + [old + 1] * (len(completion.tokens) - cut)
        expected = tiny.naive_logprobs(before, PROMPT, completion.tokens, TEMPERATURE)
        gap = (torch.tensor(completion.logprobs) - expected).abs()
        assert gap[:cut].max() < 1e-3 < gap[cut]


def test_it_wakes_from_sleep_with_new_weights_or_its_old_ones(pair, folder):
    for changed in (True, False):
        pair.engine.sleep()
        weights = pair.next_weights() if changed else pair.learner.weights(pair.engine.dtype)
        pair.engine.load_weights(weights)
        assert max(pair.gap(sample, folder).max() for sample in ask(pair)) < 1e-3


def test_a_cancelled_request_gives_nothing_and_its_id_is_free(pair):
    pair.engine.submit(0, Request(PROMPT, 4, 200, TEMPERATURE, (0,)))
    pair.engine.cancel(0)
    assert not pair.engine.busy
    assert len(ask(pair, samples=2)) == 2


@pytest.mark.parametrize("name", ["model.layers.1.self_attn.k_proj.weight", "lm_head.weight"])
def test_a_tensor_that_differs_from_the_learners_is_found(pair, name):
    weights = pair.next_weights()
    weights.fingerprint[name] += 1
    with pytest.raises(RunError, match=r"lm_head|1.self_attn") as raised:
        pair.engine.load_weights(weights)
    assert raised.value.failure.kind == "weight_sync"
    pair.engine.load_weights(pair.next_weights())


def test_an_adapter_reaches_the_engine_in_episodes_of_two_turns(settings, tmp_path):
    env = f"{SUPPORT / 'tiny_tasks.py'}:Endless"
    llm = {"lora_rank": 4, "env": env, "max_turns": 2, "group_size": 4}
    config = settings(llm=llm, rollout={"max_staleness": 0}, learner={"lr": 2e-2})
    with Trainer(config, tmp_path) as trainer:
        assert max(trainer.step()["policy/logprob_gap"] for _ in range(4)) < 1e-3
    sent = workload_of(config).learner_factory()().weights(torch.float32, force=True).tensors
    assert {".lora_" in name for name, _ in sent} == {True}


def test_a_colocated_run_learns_with_no_gap(settings, tmp_path):
    config = settings(
        steps=12, rollout={"colocate": True, "reward_processes": 0}, learner={"lr": 3e-3}
    )
    with Trainer(config, tmp_path) as trainer:
        trainer.fit()
    metrics = tiny.read_rows(tmp_path / "metrics.jsonl")
    assert max(line["policy/logprob_gap"] for line in metrics) < 1e-3
    assert metrics[-1]["reward/mean"] > metrics[0]["reward/mean"] + 0.2
