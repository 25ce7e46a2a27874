"""Generalised advantage estimation, for fresh and stale fragments."""

import numpy as np

from headrace.gym.envs.spaces import Array
from headrace.gym.types import Fragment

MAX_TRACE_WEIGHT = 2.0


def gae(
    fragment: Fragment,
    rewards: Array,
    values: Array,
    final_values: Array,
    ratios: Array,
    gamma: float,
    lam: float,
    *,
    caps_traces: bool = True,
) -> tuple[Array, Array]:
    """Return each valid transition's advantage and value target, by GAE (Schulman et al., 2016).

        delta[t]  = r[t] + gamma * V(s[t+1]) - V(s[t])
        A[t]      = delta[t] + c[t] * A[t+1],  where c[t] = gamma * lam * rho[t+1]
        target[t] = V(s[t]) + rho[t] * A[t]

    The recursion stops wherever an episode or the fragment ends. There, V(s[t+1]) is 0 after a
    termination, and otherwise comes from `final_values`, the values of `fragment.final_obs`.

    `ratios` holds rho, the probability of each action under the current policy divided by its
    probability under the behaviour policy. Where rho is 1 this is plain GAE. Elsewhere it weights
    the trace as V-trace does (Espeholt et al., 2018), but without V-trace's cap of 1. That cap
    shortens every trace, which makes learning unreliable even on CartPole. With `caps_traces`, c is
    lowered only where a product of consecutive ones would exceed `MAX_TRACE_WEIGHT`.
    """
    # The grids are (time + 1, environments). Their last row is zero, so that t + 1 always exists.
    steps, envs = fragment.valid.shape
    r, v, rho, advantage = np.zeros((4, steps + 1, envs), np.float32)
    for grid, rows in ((r, rewards), (v, values), (rho, ratios)):
        grid[:-1][fragment.valid] = rows

    continues = ~(fragment.terminated | fragment.bootstrap)
    v_next = v[1:] * continues
    v_next[fragment.bootstrap] = final_values
    advantage[:-1] = r[:-1] - v[:-1] + gamma * v_next
    c = np.float32(gamma * lam) * continues * rho[1:]
    if caps_traces and _largest_product(c) > MAX_TRACE_WEIGHT:
        _cap_products(c)
    for now, weight, later in zip(advantage[-2::-1], c[::-1], advantage[:0:-1], strict=True):
        now += weight * later
    advantages = advantage[:-1][fragment.valid]
    return advantages, values + ratios * advantages


def _largest_product(c: Array) -> float:
    """Bound the products of consecutive weights, in far less time than capping them takes."""
    logs = np.log(np.maximum(c, 1e-3)).cumsum(0)
    return float(np.exp(min((logs - np.minimum.accumulate(np.minimum(logs, 0))).max(), 1)))


def _cap_products(c: Array) -> None:
    largest = np.ones(c.shape[1], np.float32)  # of the weights that A[t+1] gives to any delta
    for weight in c[::-1]:
        np.minimum(weight, MAX_TRACE_WEIGHT / largest, out=weight)
        largest = np.maximum(weight * largest, 1)
