"""Real vLLM in Ray actors: several engines, and the ways in which one fails."""

import json
import os
import re
import subprocess
from unittest.mock import patch

import psutil
import pytest

import headrace
import scripted_model
import tiny
from headrace import RunError, Trainer
from headrace.loop.hosts import TimedRollout
from headrace.runtime.launch import ray_session
from headrace.runtime.remote import RemoteWorker
from headrace.watchdog.process_tree import is_alive

pytestmark = pytest.mark.vllm


@pytest.fixture
def config(model_folder, data):
    def make(llm=(), **changes):
        llm = {"engine": "vllm", "temperature": 0.7, **dict(llm)}
        return tiny.make_config(
            model_folder("wide-llama"), data, llm=llm, max_restarts=0, **changes
        )

    return make


def vllm_processes(out, kind):
    """Find them through the logs, since a process's title depends on how it was started."""
    logs = "".join(path.read_text() for path in out.glob("logs/rollout-*.log"))
    return [psutil.Process(int(pid)) for pid in set(re.findall(rf"\({kind} pid=(\d+)\)", logs))]


def gone(processes):
    psutil.wait_procs(processes, timeout=15)
    return not any(map(is_alive, processes))


def test_an_impossible_cache_ends_the_command_with_the_childs_own_error(config, tmp_path):
    override = "llm.engine_args.kv_cache_memory_bytes=1024"
    done = tiny.run_command(tmp_path, config(rollout={"workers": 1}), override)
    assert done.returncode == 1
    assert "cause  ValueError: " in done.stderr
    assert "raise llm.engine_args.kv_cache_memory_bytes" in " ".join(done.stderr.split())
    assert json.loads((tmp_path / "run/failure.json").read_text())["kind"] == "kv_cache"


def test_two_engines_train_and_killing_one_core_gives_one_report_and_no_orphan(config, tmp_path):
    llm = {"no_gradient_steps": 0}  # it may learn its rows before the kill
    command = tiny.command(tmp_path, config(llm, steps=10_000, rollout={"workers": 2}))
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        steps = (line for line in process.stderr if "tokens/s" in line)
        assert all(next(steps, None) for _ in range(4))
        processes = psutil.Process(process.pid).children(recursive=True)
        cores = vllm_processes(tmp_path / "run", "EngineCore")
        cores[0].kill()
        rest = process.stderr.read()
    assert (process.returncode, len(cores)) == (1, 2), rest
    assert rest.count("  cause ") == 1
    assert "SIGKILL" in rest
    assert gone(processes)
    events = tiny.read_rows(tmp_path / "run/events.jsonl")
    assert len({event["role"] for event in events if event["name"] == "generate"}) == 2


def test_a_sharded_engine_agrees_with_the_learner_and_a_death_at_sleep_is_explained(
    config, tmp_path
):
    llm = {"engine_args": {"tensor_parallel_size": 2}}
    settings = config(
        llm, steps=99, rollout={"workers": 1, "colocate": True}, learner={"workers": 1}
    )
    with Trainer(settings, tmp_path) as trainer:
        assert max(trainer.step()["policy/logprob_gap"] for _ in range(3)) < 1e-3
        (core,) = vllm_processes(tmp_path, "EngineCore")
        processes = [core, *vllm_processes(tmp_path, r"Worker_TP\d")]
        call = RemoteWorker.call

        def die_before_sleeping(worker, method, *arguments, **named):
            if method is TimedRollout.sleep:
                core.kill()
            return call(worker, method, *arguments, **named)

        with (
            patch.object(RemoteWorker, "call", die_before_sleeping),
            pytest.raises(RunError, match=r"(?s)while putting its engine to sleep.*SIGKILL"),
        ):
            trainer.step()
    assert len(processes) == 3
    assert gone(processes)


def test_explain_finds_the_cause_in_a_bare_actor_that_builds_vllm_itself(model_folder):
    class Engine:
        def __init__(self, folder):
            os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
            from vllm import LLM

            LLM(folder, dtype="float32", enforce_eager=True, kv_cache_memory_bytes=1 << 40)

        def ping(self):
            pass

    with ray_session():
        import ray

        engine = ray.remote(Engine).remote(model_folder("wide-llama"))
        expected = r"(?s)ValueError: Available memory.*lower kv_cache_memory_bytes"
        with pytest.raises(ray.exceptions.ActorDiedError, match=expected), headrace.explain():
            ray.get(engine.ping.remote())


def test_an_agent_trains_through_the_endpoint_with_its_own_stop_string(data, tmp_path):
    def agent(row, endpoint):
        import openai

        client = openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
        messages, stop = [{"role": "user", "content": row["prompt"]}], list("abcd")
        for _ in range(2):
            reply = client.chat.completions.create(model="m", messages=messages, stop=stop)
            messages += [reply.choices[0].message, {"role": "user", "content": "Go on."}]
        text = messages[-2].content or ""
        assert not set(text) & set(stop)
        return len(text)

    model = scripted_model.save_model(tmp_path / "model")
    llm = {"engine": "vllm", "agent": agent, "reward": [], "max_new_tokens": 64}
    config = tiny.make_config(model, data, steps=2, llm=llm, rollout={"workers": 1})
    metrics, _ = tiny.fit(config, tmp_path / "run")
    assert [line["reward/failed"] for line in metrics] == [0, 0]
    assert metrics[0]["policy/logprob_gap"] < 1e-3
    assert metrics[0]["completion/length_mean"] < 2 * 64 * 0.8


def test_sft_is_evaluated_on_vllm_and_then_teaches_a_student_there(config, tmp_path):
    rows = [{"prompt": f"{n}+{n}=?", "completion": str(2 * n), "answer": 2 * n} for n in range(8)]
    llm = {"algorithm": "sft", "data": rows, "reward": "exact_match", "groups_per_step": 8}
    warm_up = config(llm, steps=60, learner={"lr": 3e-3}, eval={"every": 60, "data": rows})
    metrics, _ = tiny.fit(warm_up, tmp_path / "teacher")
    assert (metrics[0]["eval/accuracy"], metrics[-1]["eval/accuracy"]) == (0, 1)

    llm |= {"algorithm": "distill", "teacher": str(tmp_path / "teacher"), "reward": []}
    metrics, _ = tiny.fit(config(llm, steps=3, rollout={"max_staleness": 0}), tmp_path / "student")
    assert all(line["policy/teacher_kl"] > 0 and line["policy/grad_norm"] > 0 for line in metrics)
    assert max(line["policy/logprob_gap"] for line in metrics) < 1e-3
