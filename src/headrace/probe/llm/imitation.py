"""What a model has to learn from its demonstrations, or from its teacher."""

from dataclasses import replace
from statistics import fmean

import torch

from headrace.analysis.learning.finding import Finding
from headrace.checkpoint.manifest import Checkpoint
from headrace.checks.check import plural
from headrace.config import Config
from headrace.core import clock
from headrace.llm.metrics import held_out_loss
from headrace.llm.model.loading import ModelInfo
from headrace.llm.workload import LLMWorkload
from headrace.probe.llm.conversation import report_conversation
from headrace.probe.llm.sampling import Sampled
from headrace.probe.llm.update import report_cost
from headrace.probe.report import ProbeReport, duration, progress

_ROWS = 16
_NOTHING_TO_LEARN = 0.001  # nats a token


def report_demonstrations(
    report: ProbeReport,
    job: Config,
    config: Config,
    workload: LLMWorkload,
    model: ModelInfo,
    start: Checkpoint | None,
) -> None:
    """Show the run's own first rows as they would be trained on, and time an update."""
    batch, began = workload.groups_per_step, clock.now()
    sampled = Sampled([], config.eval.pass_reward, at_once=max(_ROWS, batch))
    sampled.tasks = {index: workload.task(index) for index in range(sampled.at_once)}
    sampled.groups = [
        replace(task.result, id=index) for index, task in sampled.tasks.items() if task.result
    ]
    sampled.seconds.append(clock.now() - began)
    report_conversation(report, sampled, model.tokenizer)
    trained = fmean(episode.length for episode in sampled.episodes)
    prompt = fmean(len(episode.turns[0].context) for episode in sampled.episodes)
    text = f"{trained:.0f} trained tokens on average, after a prompt of {prompt:.0f}"
    report.add("length", text, length={"mean": trained, "prompt_mean": prompt})
    rows = len(train.rows) if (train := workload.sources[""].train) else 0
    epochs = config.steps * batch / rows
    text = f"{plural(config.steps, 'step')} of {batch} make {epochs:.3g} over {plural(rows, 'row')}"
    report.add("epochs", text, epochs=epochs)
    report_cost(report, job, config, workload, model, sampled, torch.float32, start)


def report_teacher(report: ProbeReport, workload: LLMWorkload, sampled: Sampled) -> None:
    """Have the teacher score the first of the sampled groups, and keep only those."""
    progress("asking the teacher")
    scorer = workload.saved_scorer()
    began = clock.now()
    sampled.groups = scorer.score(
        [group for group in sampled.groups if group.needs_logprobs][:_ROWS]
    )
    seconds = (clock.now() - began) / len(sampled.groups) * workload.groups_per_step
    kl = held_out_loss(sampled.groups, "")["loss"]
    text = f"the KL from it is {kl:.3g} nats a token; it adds {duration(seconds)} to each step"
    report.add("teacher", text, teacher={"kl": kl, "seconds": seconds})
    if abs(kl) < _NOTHING_TO_LEARN:
        summary = "the student already agrees with its teacher on these prompts"
        fix = "check that llm.teacher names the trained model, or use a stronger one"
        report.findings.append(Finding("too_easy", 0, summary, fix))
