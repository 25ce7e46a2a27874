"""The change that a replay suggests for a language model's spike."""

import pytest

from headrace.config.llm import LLMConfig
from headrace.replay.token_advice import advise

TOKEN = {"finite": True, "group": 0, "row": 7, "advantage": 1.0, "derivative": -1.0}
TOKEN |= {"logprob": -1.0, "sampler_logprob": -1.0}
GROUP = {"finite": True, "id": 0, "row": 7, "share": 0.9, "rewards": [0, None, 900], "staleness": 1}


@pytest.mark.parametrize(
    ("llm", "token", "group", "fix"),
    [
        ({"advantage": "rloo"}, {"advantage": 900, "derivative": -900}, {}, "bound the reward"),
        ({"advantage": "a.py:f"}, {"advantage": 900}, {}, "bound what llm.advantage returns"),
        ({"kl_coef": 1, "old_logprobs": "sampler"}, {"derivative": 1e4}, {}, "=recomputed"),
        ({}, {"logprob": -9.0}, {}, "rollout.max_staleness"),
        ({"dtype": "bfloat16"}, {}, {"finite": False}, "llm.dtype=float32"),
        ({}, {}, {}, "check that row"),
        ({}, {}, {"share": 0.2}, "lower learner.lr"),
    ],
)
def test_the_fix_follows_from_the_largest_token_and_group(llm, token, group, fix):
    settings = LLMConfig(model="m", data="d", reward="r", **llm)
    advice = advise(settings, [], [GROUP | group], [TOKEN | token], weights_are_finite=True)
    assert fix in advice.fix
