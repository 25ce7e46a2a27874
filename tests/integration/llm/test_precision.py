"""What `llm.dtype=auto` and an unset `llm.micro_batch_tokens` come to on each device."""

import pytest

from headrace import Config, Trainer
from headrace.llm.model import cpu_kernels
from headrace.llm.model.job_memory import estimate, fit
from headrace.workloads import workload_of


@pytest.fixture
def cpu_with(monkeypatch):
    """Pretend that bfloat16 is this many times as fast, and worth it for a tiny model."""

    def pretend(gain):
        monkeypatch.setattr(cpu_kernels, "has_bfloat16", lambda: True)
        monkeypatch.setattr(cpu_kernels, "_bfloat16_gain", lambda: gain)

    monkeypatch.setattr(cpu_kernels, "_NARROWEST_FOR_BFLOAT16", 32)
    return pretend


def is_rounded(metrics):
    return metrics["policy/logprob_gap"] > 1e-4


@pytest.mark.parametrize(("before", "after"), [(2.0, 0.1), (1.1, 2.0)])
def test_a_run_keeps_the_precision_that_was_faster_at_its_start(
    config, tmp_path, cpu_with, before, after
):
    settings = config(rollout={"max_staleness": 0})
    for gain in (before, after):
        cpu_with(gain)
        with Trainer(settings, tmp_path, resume=True) as trainer:
            metrics = trainer.step()
        assert is_rounded(metrics) == ("speed/cpu_bfloat16" in metrics) == (before == 2)
    assert metrics["step"] == 2
    assert ("computes in bfloat16" in (tmp_path / "events.jsonl").read_text()) == (before == 2)


def test_float32_can_be_asked_for(config, tmp_path, cpu_with):
    cpu_with(2.0)
    with Trainer(config(llm={"dtype": "float32"}), tmp_path) as trainer:
        assert not is_rounded(trainer.step())


@pytest.mark.parametrize(
    ("steps", "rank", "dtype"), [(20, 0, "auto"), (200, 0, "bfloat16"), (20, 4, "bfloat16")]
)
def test_a_run_whose_updates_would_be_rounded_away_stays_in_float32(
    config, cpu_with, steps, rank, dtype
):
    cpu_with(2.0)
    settings = config(steps=steps, learner={"lr": 2e-5}, llm={"lora_rank": rank})
    assert workload_of(settings).job_shape().llm.dtype == dtype


def test_a_narrow_model_stays_in_float32(cpu_with):
    cpu_with(9.0)
    assert [cpu_kernels.bfloat16_is_faster(width) for width in (16, 32)] == [False, True]


@pytest.mark.parametrize(
    ("overrides", "tokens"),
    [
        ([], 2048),
        (["learner.gpus_per_worker=1"], 8192),
        (["learner.gpus_per_worker=1", "llm.micro_batch_tokens=2048"], 2048),
    ],
)
def test_a_gpu_gets_larger_micro_batches_unless_they_are_set(overrides, tokens):
    assert Config.load("arithmetic", overrides).llm.micro_batch_tokens == tokens


def test_a_gpus_micro_batches_shrink_before_layers_are_recomputed(config):
    llm = {"groups_per_step": 64, "max_new_tokens": 100}
    job = workload_of(config(llm=llm, learner={"gpus_per_worker": 1})).job_shape()
    room = estimate(job.changed({"llm.micro_batch_tokens": 4096})).learner.gpu
    fitted, sizes = fit(job, lambda sizes: max(sizes.learner.gpu - room, 0))
    assert (fitted.llm.micro_batch_tokens, fitted.llm.gradient_checkpointing) == (4096, None)
    assert "llm.micro_batch_tokens is 4096" in sizes.note


def test_the_hit_rate_is_logged_and_is_not_shown_as_a_speed(config, tmp_path, capfd):
    with Trainer(config(), tmp_path) as trainer:
        assert 7 / 8 <= trainer.step()["speed/prefix_cache_hit_rate"] < 1
    printed = capfd.readouterr().err
    assert "tokens/s" in printed
    assert "hit rate" not in printed
