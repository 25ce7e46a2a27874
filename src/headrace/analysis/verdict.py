"""The speed verdict: a run's bottleneck, the evidence for it, and the settings to change."""

from dataclasses import dataclass

from headrace.analysis.advice import Advice, advise
from headrace.analysis.bottleneck import find_bottleneck
from headrace.analysis.profile import Profile, RunLayout
from headrace.diagnose.failure import labelled

_FULL_CPU_SHARE = 0.85
_RELATIONS = {"balanced": "is", "agent": "is limited by its", "teacher": "is limited by its"}
# What to suggest for each bottleneck, when no setting is predicted to help.
_OTHER_REMEDIES = {
    "generation": "try shorter completions, a smaller network or more hardware",
    "filtering": "try prompts that the model solves only some of the time",
    "reward": "try a faster reward function, or more cores",
    "environment": "try a faster or vectorised environment, or more cores",
    "agent": "try faster tools, or make sure that an async agent awaits them and never blocks",
    "training": "try a smaller network, or a faster device for the learner",
    "teacher": "try a smaller teacher",
    "data": "try larger batches, so that there are fewer steps to keep records of",
    "weight_sync": "try larger batches, so that the weights are sent less often",
    "evaluation": "try a smaller evaluation, or eval.parallel=true",
    "checkpoint": "try a faster disk",
    "balanced": "the learner and the workers are both busy, so only more hardware would help",
}
_DRAW_BY_DIFFICULTY = (
    "set llm.draw_by_difficulty=true, so that from the third epoch on, rows that are always or "
    "never solved are drawn less often"
)


@dataclass(frozen=True)
class Verdict:
    """What limits a run and what to change. Its fields are keys of `headrace report --json`."""

    bottleneck: str | None
    evidence: str
    """One sentence on each line."""
    advice: list[Advice]

    @property
    def title(self) -> str:
        if self.bottleneck is None:
            return "there is no speed verdict"
        relation = _RELATIONS.get(self.bottleneck, "is limited by")
        return f"this run {relation} {self.bottleneck.replace('_', ' ')}"

    def __str__(self) -> str:
        rows = [("seen", self.evidence), ("try", "\n".join(map(str, self.advice)))]
        return labelled(self.title, [(label, text) for label, text in rows if text])


def speed_verdict(profile: Profile) -> Verdict:
    if not ((layout := profile.layout) and (bottleneck := find_bottleneck(profile))):
        return Verdict(None, "no step has been trained", [])
    name, evidence = bottleneck.name, [bottleneck.evidence]
    if name in ("generation", "environment", "filtering"):
        if layout.rollout_on_gpu and layout.most_workers <= layout.workers:
            evidence.append("the GPUs have no room for another rollout worker")
        elif profile.worker_cores() * max(layout.workers, 1) > _FULL_CPU_SHARE * layout.cores:
            cores = f"all {layout.cores:g} cores"
            evidence.append(f"the workers already use {cores}, so more workers would not help")
    if name == "filtering" and not layout.draws_by_difficulty:
        evidence.append(_DRAW_BY_DIFFICULTY)
    if name == "teacher":
        evidence.append(_teachers_remedy(layout))
    if not (advice := advise(profile, name)):
        evidence.append(f"no setting is predicted to give a 10% speed-up; {_OTHER_REMEDIES[name]}")
    return Verdict(name, "\n".join(evidence), advice)


def _teachers_remedy(layout: RunLayout) -> str:
    if layout.teachers:
        return f"with devices to spare, raise teacher.workers (now {layout.teachers})"
    return (
        "it shares the learner's device; with one to spare, set teacher.workers=1 and, for a GPU, "
        "teacher.gpus_per_worker=1, so that it scores groups while the learner trains"
    )
