"""Whole runs on one real Ray, which the tests share as a caller's own."""

import json

import pytest
import torch
from safetensors.torch import load_file

import tiny
from fake_driver import eventually
from headrace import InputError, RunError, Trainer
from headrace.runtime.cpus import cpu_limit
from headrace.runtime.launch import ray_session
from headrace.runtime.weights import Weights, publish
from headrace.telemetry.jsonl import read_jsonl


@pytest.fixture(scope="module", autouse=True)
def ray():
    with ray_session():
        import ray

        yield ray


def test_versions_of_the_weights_reuse_shared_memory():
    tensors = [("weight", torch.ones(2 << 20))]

    def address(version):
        [(_, stored)] = publish(Weights(version, tensors, torch.float32, {})).tensors
        return stored.data_ptr()

    assert len({address(version) for version in range(40)}) < 20


def test_more_workers_than_cores_learn_asynchronously(config, data, tmp_path, ray):
    workers = min(cpu_limit() + 1, 3)
    settings = config(
        steps=20,
        rollout={"workers": workers, "max_staleness": 2},
        learner={"lr": 1e-2},
        eval={"every": 20, "data": data, "samples": 8, "temperature": 1.0},
    )
    with Trainer(settings, tmp_path) as trainer:
        trainer.fit()

    metrics = tiny.read_rows(tmp_path / "metrics.jsonl")
    assert metrics[-1]["eval/reward_mean"] > metrics[0]["eval/reward_mean"] + 0.3
    assert max(line["async/staleness_max"] for line in metrics[1:]) in (1, 2)
    assert sorted(g["id"] for g in tiny.read_rows(tmp_path / "groups.jsonl")) == list(range(80))
    events = tiny.read_rows(tmp_path / "events.jsonl")
    assert len({event["role"] for event in events if event["name"] == "generate"}) == workers
    assert ray.is_initialized()


@pytest.mark.parametrize(("rollout", "learner"), [(1, 1), (0, 1)])
def test_any_layout_makes_the_same_update(config, tmp_path, rollout, learner):
    def run(name, rollout, learner):
        settings = config(
            steps=3,
            llm={"reward": tiny.reward("prints_its_process")},
            rollout={"workers": rollout, "max_staleness": 0},
            learner={"workers": learner, "lr": 1e-3},
        )
        with Trainer(settings, tmp_path / name) as trainer:
            assert trainer.fit()["policy/logprob_gap"] < 1e-3
            return load_file(trainer.save() / "model/model.safetensors")

    tiny.assert_same_update(run("ray", rollout, learner), run("local", 0, 0), config().llm.model)
    assert (tmp_path / "ray/logs/learner-0.0.log").exists()
    if rollout:
        assert "scoring in" in (tmp_path / "ray/logs/rollout-0.0.log").read_text()


def test_the_buffer_fills_between_steps_and_a_dead_worker_ends_the_run(config, tmp_path):
    llm = {"reward": tiny.reward("flat_on_odd_rows"), "sample_full_batch": True}
    settings = config(steps=99, max_restarts=0, llm=llm, rollout={"workers": 1})

    def generated_with_gradient():
        events = read_jsonl(tmp_path / "events.jsonl")
        return sum(event.get("cost", {}).get("outcome") == "GRADIENT" for event in events)

    with Trainer(settings, tmp_path) as trainer:
        trainer.step()
        # Nobody is asking for a batch, yet filtered groups are replaced until the cap is reached.
        eventually(lambda: generated_with_gradient() == 4 + 8, 120)
        # A group's event is written just before the group enters the buffer.
        eventually(lambda: len(trainer._loop._schedule.buffer) == 8, 10)
        assert trainer.step()["async/gen_buffer_qsize_at_wait_start"] == 8

        tiny.actor_named(tmp_path, "rollout-0").kill()
        with pytest.raises(RunError, match=r"rollout-0 .* died"):
            trainer.fit()

    failure = json.loads((tmp_path / "failure.json").read_text())
    assert (failure["role"], failure["log"]) == (
        "rollout-0",
        str(tmp_path / "logs/rollout-0.0.log"),
    )
    last = tiny.read_rows(tmp_path / "metrics.jsonl")[-1]["step"]
    assert (tmp_path / f"checkpoints/step-{last}").is_dir()


def test_an_error_inside_an_actor_keeps_its_message(config, tmp_path):
    llm = {"engine_args": {"kv_cache_memory_bytes": 100}}
    with (
        Trainer(config(llm=llm, rollout={"workers": 1}), tmp_path) as trainer,
        pytest.raises(InputError, match=r"^the engine's cache holds 0 tokens"),
    ):
        trainer.step()


def test_asking_for_more_than_there_is_never_hangs(config, tmp_path, ray):
    with pytest.raises(
        InputError, match=r"rollout-0 needs .* 1 GPU on one node, and none has room"
    ):
        Trainer(config(rollout={"workers": 64, "gpus_per_worker": 1}), tmp_path)

    hog = ray.remote(num_cpus=cpu_limit())(type("Hog", (), {"ping": lambda self: 1})).remote()
    ray.get(hog.ping.remote())
    with pytest.raises(RunError, match=r"(?s)no room for rollout-0.*needs 1 CPU.* 0 of \d+ CPU"):
        Trainer(config(rollout={"workers": 1}, cluster={"start_timeout_s": 2}), tmp_path)
    ray.kill(hog)


def test_another_process_attaches_by_address(config, tmp_path, ray):
    address = ray.get_runtime_context().gcs_address
    settings = config(steps=2, rollout={"workers": 1}, cluster={"address": address})
    done = tiny.run_command(tmp_path, settings)
    assert done.returncode == 0, done.stderr
    assert len(ray._private.state.jobs()) == 2
