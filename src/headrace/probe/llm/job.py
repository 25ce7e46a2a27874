"""The stages of a language model's probe, in order."""

import gc
from contextlib import closing

import torch

from headrace.checkpoint.manifest import Checkpoint
from headrace.config import Config
from headrace.core.protocols import Workload
from headrace.llm.model.loading import ModelSource
from headrace.llm.rollout.worker import LLMRolloutWorker
from headrace.llm.workload import LLMWorkload
from headrace.posix import return_free_memory
from headrace.probe.llm import truncation
from headrace.probe.llm.conversation import report_conversation
from headrace.probe.llm.exploits import report_exploits
from headrace.probe.llm.imitation import report_demonstrations, report_teacher
from headrace.probe.llm.rewards import report_rewards
from headrace.probe.llm.sampling import sample
from headrace.probe.llm.scoring import Scorer
from headrace.probe.llm.success import report_success
from headrace.probe.llm.update import report_cost
from headrace.probe.report import ProbeReport, progress
from headrace.runtime.cpus import compute_cores


def probe_llm(
    job: Config, config: Config, workload: Workload, start: Checkpoint | None, report: ProbeReport
) -> None:
    """Probe under `config`, which is `job` fitted to this machine.

    The engine is closed before the learner is made, so that each has the device to itself.
    """
    llm = config.llm
    assert llm is not None
    assert isinstance(workload, LLMWorkload)
    progress(f"loading {llm.model}")
    model = ModelSource(llm.model, workload.state()["commit"]).info()
    if llm.algorithm == "sft":
        report_demonstrations(report, job, config, workload, model, start)
        return
    longest = workload.task(0).payload.max_episode_tokens + truncation.extra_tokens(llm)
    longest = min(longest, model.context or longest)
    if workload.vllm_arguments:
        longest = workload.vllm_arguments["max_model_len"] = (
            llm.engine_args.max_model_len or longest
        )

    with closing(workload.rollout_factory()()) as rollout:
        assert isinstance(rollout, LLMRolloutWorker)
        rollout.set_threads(compute_cores())
        if start:
            with closing(workload.learner_factory()(start=start)) as learner:
                rollout.load_weights(learner.weights(rollout.dtype))
            del learner
        sampled = sample(config, workload, rollout, report)
        continued = truncation.run_on(rollout.engine, sampled, llm, longest)
    report.notes += rollout.notes
    dtype = rollout.dtype
    del rollout
    gc.collect()
    return_free_memory()
    torch.cuda.empty_cache()

    report_conversation(report, sampled, model.tokenizer, has_agent=llm.has_agent)
    report_success(report, sampled, llm)
    source = workload.sources[""]
    with closing(Scorer(config, source.scoring, source.chat, model, sampled)) as scorer:
        truncation.report_truncation(report, sampled, continued, scorer, llm)
        if llm.is_scored:
            progress("trying the rewards")
            report_rewards(report, sampled, source.scoring, config)
        if llm.is_scored and llm.group_size > 1:  # or the reward is only measured
            report_exploits(report, sampled, scorer, llm)
    if llm.teacher:
        report_teacher(report, workload, sampled)
    report_cost(report, job, config, workload, model, sampled, dtype, start)
