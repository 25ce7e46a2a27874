"""AdamW for a model that may be sharded, with its moments on the device or in CPU memory."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import AdamW

from headrace.llm.learner.sharding import local, placed_like
from headrace.llm.model.parts import Model
from headrace.runtime.distributed import ProcessGroup
from headrace.watchdog import heartbeat

_MOMENTS = ("exp_avg", "exp_avg_sq")


def gradient_norm(gradients: list[Tensor], ranks: ProcessGroup) -> float:
    """Return the norm of the whole gradient, given this rank's shards of it."""
    return math.sqrt(ranks.sum(torch.nn.utils.get_total_norm(gradients).double() ** 2))


class Optimizer:
    """Fused AdamW, with no weight decay on vectors.

    With `offload`, a parameter's moments are on the device only during its own update.
    """

    def __init__(self, model: Model, weight_decay: float, *, offload: bool) -> None:
        self._trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        groups: list[dict[str, Any]] = [
            {"params": [p for p in self._trained.values() if p.dim() > 1]},
            {"params": [p for p in self._trained.values() if p.dim() <= 1], "weight_decay": 0.0},
        ]
        self._adamw = AdamW(groups, weight_decay=weight_decay, fused=True)
        self._offload = offload
        self._offloaded: dict[Tensor, dict[str, Tensor]] = {}

    def gradients(self) -> list[Tensor]:
        """Return this rank's shard of each gradient."""
        return [local(p.grad) for p in self._trained.values() if p.grad is not None]

    def zero_grad(self) -> None:
        self._adamw.zero_grad()

    def step(self, lr: float) -> None:
        for group in self._adamw.param_groups:
            group["lr"] = lr
        if not self._offload:
            self._adamw.step()
            return
        pending = [(p, p.grad) for p in self._trained.values() if p.grad is not None]
        self.zero_grad()  # AdamW skips a parameter that has no gradient
        for parameter, gradient in pending:
            parameter.grad = gradient
            self._adamw.state[parameter].update(self._fetch_moments(parameter))
            self._adamw.step()
            self._offload_moments(parameter)
            parameter.grad = None
            heartbeat.beat()

    def state(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the state under `parameter/key`, fetching one parameter's moments at a time."""
        for name, parameter in self._trained.items():
            state = self._adamw.state.get(parameter, {}) | self._fetch_moments(parameter)
            # Sorted, as every rank must gather them in the same order.
            yield from ((f"{name}/{key}", state[key]) for key in sorted(state))

    def load(self, full_name: str, tensor: Tensor, ranks: ProcessGroup) -> None:
        """Load one entry of `state`, given as an unsharded tensor."""
        name, _, key = full_name.rpartition("/")
        parameter = self._trained[name]
        state = self._adamw.state[parameter]
        if key in _MOMENTS:
            state[key] = placed_like(parameter, tensor, ranks)
        else:
            state[key] = tensor.clone().to(parameter.device)
        if self._offload:
            self._offload_moments(parameter)

    def _fetch_moments(self, parameter: Tensor) -> dict[str, Tensor]:
        moments = {}
        for key, stored in self._offloaded.get(parameter, {}).items():
            moments[key] = torch.empty_like(parameter).detach()
            local(moments[key]).copy_(stored)
        return moments

    def _offload_moments(self, parameter: Tensor) -> None:
        state, stored = self._adamw.state[parameter], self._offloaded.setdefault(parameter, {})
        for key in state.keys() & _MOMENTS:
            moment = local(state.pop(key))
            if key not in stored:
                stored[key] = torch.empty_like(moment, device="cpu")
            stored[key].copy_(moment)
