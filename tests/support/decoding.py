"""Checks of the built-in engine against plain transformers, for any tiny architecture."""

import random

import torch
from torch.testing import assert_close

import tiny
from headrace.llm.engines.native.decoder import BatchedDecoder
from headrace.llm.engines.native.fused_llama import FusedLlama
from headrace.llm.types import Request
from headrace.runtime.weights import Weights, fingerprint

PROMPTS = [[1, 5, 6], [1, 5, 6, 7, 8, 9, 10, 11, 12], [1], [1, *range(3, 40)] * 4]


def request(prompt=PROMPTS[0], samples=4, tokens=12, temperature=1.0, seed=0):
    return Request(prompt, samples, tokens, temperature, (seed,))


def weights_of(model, version):
    every_name = model.named_parameters(remove_duplicate=False)
    prints = {name: fingerprint(tensor, torch.float32) for name, tensor in every_name}
    return Weights(version, list(model.named_parameters()), torch.float32, prints)


def assert_greedy_output_equals_transformers(model_folder, architecture):
    engine = tiny.make_engine(model_folder(architecture))
    model = tiny.load_model(model_folder(architecture))
    assert isinstance(engine.decoder, BatchedDecoder) == (architecture in tiny.PACKED), engine.notes

    is_fused = architecture in ("llama", "mistral-sliding", "qwen2", "qwen3")
    assert isinstance(getattr(engine.decoder, "body", None), FusedLlama) == is_fused

    results = tiny.generate(engine, [request(p, 1, 20, temperature=0) for p in PROMPTS])

    for prompt, (completion,) in zip(PROMPTS, results, strict=True):
        assert completion.tokens == tiny.greedy(model, prompt, 20)


def assert_logprobs_stay_right(model_folder, architecture):
    engine = tiny.make_engine(model_folder(architecture), stop=(2, 3, 4))
    model = tiny.load_model(model_folder(architecture))
    requests = [request(p, 5, 8 + 3 * n, 0.5 + n / 2, seed=n) for n, p in enumerate(PROMPTS)]
    ended = []
    for number, asked in enumerate(requests):
        engine.submit(number, asked)
        ended += engine.step() + engine.step()
    while engine.busy:
        ended += engine.step()

    assert len({(number, index) for number, index, _ in ended}) == len(ended) == 20
    for number, _, completion in ended:
        asked, tokens = requests[number], completion.tokens
        expected = tiny.naive_logprobs(model, asked.prompt, tokens, asked.temperature)
        assert_close(completion.logprobs, expected.tolist(), atol=1e-3, rtol=0)
        assert not {2, 3, 4} & set(tokens[:-1])
        assert completion.finish_reason == ("stop" if tokens[-1] in (2, 3, 4) else "length")
        assert completion.finish_reason == "stop" or len(tokens) == asked.max_new_tokens


def assert_episodes_stay_right(engine, model, seed=0, longest_turn=12):
    """Run episodes that share prefixes, rewrite their history, fork and get cancelled.

    Returns each request with one of its completions.
    """
    rng = random.Random(seed)

    def text(longest):
        return [rng.randrange(3, 40) for _ in range(rng.randint(1, longest))]

    system = [1, *text(9), *range(3, 40), *range(39, 9, -1)]
    openings = [system + text(40) for _ in range(3)] + [text(5)]
    queue, asked, ended = [rng.choice(openings) for _ in range(8)], [], []
    while queue or engine.busy:
        while queue and (not engine.busy or rng.random() < 0.7):
            samples, tokens = rng.choice([1, 1, 3]), rng.randint(1, longest_turn)
            asked.append(request(queue.pop(), samples, tokens, rng.choice([0.7, 1]), len(asked)))
            engine.submit(len(asked) - 1, asked[-1])
        for number, index, completion in engine.step():
            ended.append((asked[number], completion))
            history = asked[number].prompt + completion.tokens
            if not index and len(history) < 150:
                queue.append(history[: len(history) - rng.choice([0, 0, 0, 5])] + text(30))
        if rng.random() < 0.02:
            engine.cancel(rng.randrange(len(asked)))
    assert len(ended) > 20
    for one, completion in ended:
        expected = tiny.naive_logprobs(model, one.prompt, completion.tokens, one.temperature)
        assert_close(completion.logprobs, expected.tolist(), atol=1e-3, rtol=0)
    return ended
