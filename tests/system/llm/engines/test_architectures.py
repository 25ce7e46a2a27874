"""The built-in engine on every tiny architecture."""

import pytest

import tiny
from decoding import (
    assert_episodes_stay_right,
    assert_greedy_output_equals_transformers,
    assert_logprobs_stay_right,
)


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_greedy_output_equals_transformers(model_folder, architecture):
    assert_greedy_output_equals_transformers(model_folder, architecture)


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_logprobs_stay_right_as_requests_join_fork_and_leave(model_folder, architecture):
    assert_logprobs_stay_right(model_folder, architecture)


@pytest.mark.parametrize("architecture", tiny.PACKED)
def test_logprobs_stay_right_in_a_small_cache_that_episodes_share(model_folder, architecture):
    engine = tiny.make_engine(folder := model_folder(architecture), kv_cache_memory_bytes=1 << 17)
    assert_episodes_stay_right(engine, tiny.load_model(folder), seed=len(architecture))
