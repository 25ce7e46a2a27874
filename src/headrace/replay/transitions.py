"""Replaying all of a PPO step's updates, and dividing their gradients among the transitions.

A transition's part in an update is its gradient's projection on the update's, which is the
derivative of the update's norm by that transition's weight in the loss. One more backward pass
gives it for every transition at once.
"""

import json
import math
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from headrace.config.gym import GymConfig
from headrace.config.objects import OBJECT
from headrace.core.schedule import Outcome
from headrace.core.types import Group
from headrace.diagnose.failure import RunError
from headrace.errors import InputError
from headrace.gym.envs.spaces import Array
from headrace.gym.models.actor_critic import ModelSpec
from headrace.gym.ppo.learner import PPOLearner
from headrace.gym.ppo.loss import AutogradLoss
from headrace.gym.ppo.recording import read_batch
from headrace.gym.saved import load_weights, read_spec
from headrace.gym.types import Fragment
from headrace.log import ignoring
from headrace.replay.result import (
    MOST_SHOWN,
    Attribution,
    Entry,
    Explanation,
    KeptStep,
    largest_first,
)

_TOLERANCE = 0.05  # the rounding of one device grows over a step's updates
_OUTLIER = 20.0  # times the median
_LARGE = 100.0


class _AttributingLearner(PPOLearner):
    """The learner, which also divides each update's gradient among its transitions."""

    def replay(self, folder: Path, fragments: list[Fragment], lr: float) -> float:
        """Repeat the step from the state in `folder`, and return its gradient norm."""
        load_weights(self.agent, folder)
        self._load_optimizer(folder)
        self._autograd = AutogradLoss(self.agent, self._optimizer.gradient, self._gym)
        self.began_finite = bool(self.agent.flat.isfinite().all())
        self.prepare([Group(0, Outcome.GRADIENT, 0, [], fragment) for fragment in fragments])
        self.batch = self._batch
        self.projections = np.zeros(len(self.batch.actions))
        """By transition, summed over the updates. NaN for one that makes a gradient non-finite."""
        with ignoring(RunError, because="the run ended at this step too"):
            return self.train(lr).metrics["policy/grad_norm"]
        return math.nan

    def _optimizer_step(self, which: Tensor, lr: float) -> float:
        batch, rows = self.batch, self.batch.rows_of(which)
        weights = torch.ones(len(rows), requires_grad=True)
        # The other kernels of attention and of LSTMs have no second derivative.
        with sdpa_kernel(SDPBackend.MATH), torch.backends.mkldnn.flags(False, allow_tf32=None):
            norm = self._norm(which, weights)
            if norm.isfinite():
                self.projections[rows.numpy()] += torch.autograd.grad(norm, weights)[0].numpy()
            else:
                by_size = batch.value_targets[which].abs().argsort(descending=True)
                suspects = which if batch.sequences else which[by_size]
                self.projections[list(islice(self._nonfinite(suspects), MOST_SHOWN))] = math.nan
        return super()._optimizer_step(which, lr)

    def _norm(self, which: Tensor, weights: Tensor | int = 1) -> Tensor:
        minibatch = self.batch.select(which)
        loss = self._autograd.loss(minibatch, lambda terms: (terms * weights).mean())[0]
        trained = [parameter for parameter in self.agent.parameters() if parameter.requires_grad]
        parts = torch.autograd.grad(loss, trained, create_graph=True, materialize_grads=True)
        return torch.cat([part.flatten() for part in parts]).double().norm()  # type: ignore[no-any-return]

    def _nonfinite(self, which: Tensor) -> Iterator[int]:
        """Find, by halving, the transitions or sequences whose own gradient is not finite."""
        if self._norm(which).isfinite():
            return
        if len(which) == 1:
            yield from self.batch.rows_of(which).tolist()
        else:
            for half in which.tensor_split(2):
                yield from self._nonfinite(half)


def replay_ppo(kept: KeptStep) -> Attribution:
    groups = kept.groups("id", "fragment", "env_steps", "rewards", "staleness")
    gym, settings, caps_traces, fragments = read_batch(kept.folder, len(groups))
    spec = _model_spec(kept)
    learner = _AttributingLearner(spec, gym, settings, seed=0, caps_traces=caps_traces)
    norm = learner.replay(kept.folder, fragments, settings.lr)

    is_finite = np.isfinite(learner.projections)
    shares = learner.projections / (learner.projections.sum() or 1)
    sizes = [len(fragment.rewards) for fragment in fragments]
    owners = np.repeat(np.arange(len(groups)), sizes)
    for index, group in enumerate(groups):
        own = owners == index
        group |= {"share": shares[own].sum(), "finite": bool(is_finite[own].all())}
    places = np.concatenate([np.argwhere(fragment.valid) for fragment in fragments])
    columns = {
        "share": shares,
        "finite": is_finite,
        "fragment": np.array([group["fragment"] for group in groups])[owners],
        "env": places[:, 1],
        "time": places[:, 0],
        "reward": np.concatenate([fragment.rewards for fragment in fragments]),
        "advantage": learner.batch.advantages.numpy(),
        "value_target": learner.batch.value_targets.numpy(),
        "largest_observation": np.concatenate([_largest_observations(f) for f in fragments]),
    }
    ranked = np.argsort(-np.abs(shares if is_finite.all() else columns["value_target"]))
    ranked = ranked if is_finite.all() else ranked[~is_finite[ranked]]

    def transition(row: int) -> Entry:
        return {name: column[row].item() for name, column in columns.items()}

    transitions = [transition(row) for row in ranked[:MOST_SHOWN]]
    rewards = np.abs(columns["reward"])
    if not learner.began_finite:
        cause = "the weights were not finite before this step began"
        advice = Explanation(
            cause, "lower learner.lr, and go on from a checkpoint of an earlier step"
        )
    else:
        richest, usual = transition(int(rewards.argmax())), float(np.median(rewards))
        advice = _advise(gym, spec, transitions[0], richest, usual)
    return Attribution(norm, _TOLERANCE, advice, largest_first(groups), transitions=transitions)


def _model_spec(kept: KeptStep) -> ModelSpec:
    """Describe the network. The user's own is loaded from where the run's settings now name it."""
    model = json.loads((kept.folder / "policy.json").read_bytes())["model"]
    model = model and (kept.current_setting("gym.model") or model)
    if model and model.startswith(OBJECT):
        raise InputError(
            f"the network {model.removeprefix(OBJECT)} was a Python object, and is recorded by "
            f"name only; set gym.model to file.py:NAME in {kept.run / 'config.toml'}"
        )
    return read_spec(kept.folder, model)


def _largest_observations(fragment: Fragment) -> Array:
    """Return the largest magnitude in each observation, leaving out pixels and indices."""
    rows = len(fragment.rewards)
    leaves = [leaf.reshape(rows, -1) for leaf in fragment.observations if leaf.dtype.kind == "f"]
    return np.asarray(np.max([np.zeros(rows), *(np.abs(leaf).max(1) for leaf in leaves)], axis=0))


def _advise(
    gym: GymConfig, spec: ModelSpec, top: Entry, richest: Entry, usual: float
) -> Explanation:
    """`top` has the largest share, `richest` the largest reward, and `usual` is a median reward."""

    def place(transition: Entry) -> str:
        return "environment {env} at time {time} of fragment {fragment}".format(**transition)

    def scale(what: str, *, is_scaled: bool) -> str:
        bound = f"bound the environment's {what}"
        return bound if is_scaled else f"{bound}, or set gym.normalize_{what}=true"

    rewards_fix = scale("rewards", is_scaled=gym.normalize_rewards)
    if abs(richest["reward"]) > _OUTLIER * max(usual, 1):
        cause = f"{place(richest)} gave a reward of {richest['reward']:.3g}"
        return Explanation(f"{cause}, where the median size is {usual:.3g}", rewards_fix)
    if top["largest_observation"] > _LARGE:
        cause = f"{place(top)} gave an observation as large as {top['largest_observation']:.3g}"
        return Explanation(cause, scale("observations", is_scaled=gym.normalize_observations))
    if not top["finite"] and spec.model:
        return Explanation(
            f"gym.model's gradient is not finite for the observation of {place(top)}",
            "clamp what goes into each exp, log, sqrt and division in gym.model, also in the "
            "branch of a torch.where that is not taken",
        )
    if abs(top["value_target"]) > _LARGE and not gym.normalize_rewards:
        cause = f"the value network's targets are as large as {top['value_target']:.3g}"
        return Explanation(cause, rewards_fix)
    cause = "no reward or observation stands out, so the updates move the network too far"
    return Explanation(cause, "lower learner.lr, or set gym.target_kl")
