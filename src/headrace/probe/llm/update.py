"""The time and the memory of a language model's step, from an update that is thrown away."""

import math
from contextlib import closing
from dataclasses import replace
from statistics import fmean

import torch

from headrace.analysis.learning.finding import Finding
from headrace.checkpoint.manifest import Checkpoint
from headrace.checks.check import plural
from headrace.config import Config
from headrace.config.llm import LLMConfig
from headrace.core import clock
from headrace.core.types import Group, ResourceEstimate
from headrace.diagnose.probes import available_memory
from headrace.llm.model.job_memory import estimate
from headrace.llm.model.learner_memory import ModelShapes
from headrace.llm.model.loading import ModelInfo, compute_dtype
from headrace.llm.workload import LLMWorkload
from headrace.log import logger
from headrace.probe.llm.sampling import Sampled
from headrace.probe.report import ProbeReport, progress
from headrace.probe.step import PartOfStep, PeakMemory, peak_memory, report_step
from headrace.runtime.devices import free_memory, is_out_of_memory, pick_device

_USUAL_S, _LONGEST_S = 15, 90  # for the update, which gets fewer groups than a step's if need be
_FLOPS_PER_PARAMETER = 6  # for each token, in a forward and a backward pass


def report_cost(
    report: ProbeReport,
    job: Config,
    config: Config,
    workload: LLMWorkload,
    model: ModelInfo,
    sampled: Sampled,
    engine_dtype: torch.dtype,
    start: Checkpoint | None,
) -> None:
    """Add the cost of a step. Without a KL penalty, only groups with a gradient are trained on."""
    llm = config.llm
    assert llm is not None
    assert job.llm is not None
    share = max(len(sampled.with_gradient), 1) / len(sampled.groups)
    generated = llm.groups_per_step / (share if llm.sample_full_batch else 1)
    rollouts = _scaled(sampled.batch_seconds, sampled.at_once, generated)
    trained = llm.groups_per_step if llm.kl_coef else generated * share

    device, shapes = (
        pick_device(config.learner.gpus_per_worker, "learner"),
        ModelShapes(model.shapes),
    )
    groups = sampled.with_gradient or [_with_advantages(sampled.groups[0])]
    flops = _FLOPS_PER_PARAMETER * shapes.parameters * llm.updates_per_batch
    speed = _flops_per_second(workload.job_shape().llm, device)  # in the dtype that was chosen
    group_s = flops * fmean(map(_tokens, groups)) / speed
    count = min(math.ceil(trained), math.ceil(_USUAL_S / group_s))
    groups = groups[:count] if group_s < _LONGEST_S else []

    def shortfall(sizes: ResourceEstimate) -> int:
        on_gpu = sizes.learner.gpu - free_memory(device)
        return max(sizes.learner.host - available_memory(), 0) + max(on_gpu, 0)

    sizes = workload.fit_memory(shortfall)
    why = "it does not fit in this machine's memory" if groups else "it is too slow to try here"
    update, peak = PartOfStep(group_s * trained, f"estimated from its arithmetic, as {why}"), None
    if groups and not shortfall(sizes):
        progress("timing an update")
        report.notes += filter(None, [sizes.note])
        try:
            seconds, peak = _update(report, config, workload, groups, engine_dtype, start)
            update = _scaled(seconds, len(groups), trained)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            logger.debug("the update is estimated instead", exc_info=True)
    as_laid_out = replace(workload.job_shape(), config=job, llm=job.llm)
    report_step(report, config, rollouts, update, peak, estimate(as_laid_out))


def _update(
    report: ProbeReport,
    config: Config,
    workload: LLMWorkload,
    groups: list[Group],
    engine_dtype: torch.dtype,
    start: Checkpoint | None,
) -> tuple[float, PeakMemory]:
    """Train a new learner on these groups. Return the seconds and the memory that this took."""
    with peak_memory() as peak, closing(workload.learner_factory()(start=start)) as learner:
        learner.weights(engine_dtype)  # tells it how much of a logprob gap is only rounding
        began = clock.now()
        learner.prepare(groups)
        result = learner.train(config.learner.lr)
        seconds = clock.now() - began
    if (gap := result.metrics.get("policy/logprob_gap")) is not None:
        report.record(logprob_gap=gap)
    else:
        loss = result.metrics["policy/loss"]
        report.add("loss", f"{loss:.3g} nats a token, on {plural(len(groups), 'row')}", loss=loss)
    incidents = dict(result.incidents)
    if message := incidents.pop("logprob_gap", None):
        summary, _, fix = message.rpartition("; ")
        report.findings.append(Finding("sampler_mismatch", 0, summary, fix))
    report.notes += [*learner.notes, *incidents.values()]
    return seconds, peak


def _scaled(seconds: float, measured: int, needed: float) -> PartOfStep:
    """Scale the time of `measured` groups to that of the `needed` ones."""
    if measured == needed:
        return PartOfStep(seconds)
    basis = f"measured on {plural(measured, 'group')}, and scaled to a step's {needed:.3g}"
    return PartOfStep(seconds * needed / measured, basis)


def _with_advantages(group: Group) -> Group:
    """Return a copy that gives a gradient, so that there is an update to measure."""
    return replace(group, payload=[replace(episode, advantage=1.0) for episode in group.payload])


def _tokens(group: Group) -> int:
    """Return about how many tokens the learner computes. It computes the prompt only once."""
    lasts = [episode.turns[-1] for episode in group.payload if episode.turns]
    prompt = min((len(t.turns[0].context) for t in group.payload if t.turns), default=1)
    return prompt + sum(len(t.context) + len(t.completion.tokens) - prompt for t in lasts)


def _flops_per_second(llm: LLMConfig, device: torch.device) -> float:
    """Time a matrix product on the device."""
    side = 1024 if device.type == "cpu" else 8192
    matrix = torch.ones(side, side, dtype=compute_dtype(llm.dtype, device), device=device)
    seconds = []
    for _ in range(3):
        began = clock.now()
        (matrix @ matrix)[0, 0].item()  # reading a value waits for a GPU
        seconds.append(clock.now() - began)
    return 2 * side**3 / min(seconds)
