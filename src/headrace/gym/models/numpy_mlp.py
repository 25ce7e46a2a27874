"""The built-in MLPs in NumPy, on views of their torch parameters.

A small MLP spends its time on the overhead of each operation, which is far lower in NumPy.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import ThreadpoolController
from torch import Tensor, nn

from headrace.gym.envs.spaces import Array
from headrace.gym.models.actor_critic import ActorCritic
from headrace.gym.models.networks import BuiltInNetwork


class Activation(NamedTuple):
    """An activation function. Both of its parts work in place."""

    apply: Callable[[Array], Array]
    """Replaces its argument with the function's values, and returns what `slope` needs."""
    slope: Callable[[Array], Array]
    """Returns the derivative, and may overwrite its argument."""


def _elu(x: Array) -> Array:
    return np.maximum(x, np.expm1(np.minimum(x, 0)), out=x)


def _silu(x: Array) -> Array:
    sigmoid = np.tanh(x / 2) / 2 + 0.5  # unlike exp(-x), this cannot overflow
    x *= sigmoid
    return sigmoid + x * (1 - sigmoid)


ACTIVATIONS = {
    "tanh": Activation(
        lambda x: np.tanh(x, out=x), lambda y: np.subtract(1, np.square(y, out=y), out=y)
    ),
    "relu": Activation(lambda x: np.maximum(x, 0, out=x), lambda y: np.sign(y, out=y)),
    "elu": Activation(_elu, lambda y: np.add(np.minimum(y, 0, out=y), 1, out=y)),
    "silu": Activation(_silu, lambda slope: slope),
}


def suits_numpy(agent: ActorCritic) -> bool:
    """Whether it is a pair of built-in MLPs on a CPU, too small to gain from torch's threads."""
    is_plain = type(agent.network) is BuiltInNetwork
    return is_plain and agent.device.type == "cpu" and agent.max_threads == 1


def linear_layers(mlp: nn.Module) -> list[nn.Linear]:
    return [layer for layer in mlp.children() if isinstance(layer, nn.Linear)]


def view(tensor: Tensor | None) -> Array:
    assert tensor is not None
    return tensor.detach().numpy()


def one_blas_thread() -> AbstractContextManager[Any]:
    """NumPy's other threads would gain nothing here, and spin on cores that other workers need."""
    return _thread_pools().limit(limits=1)  # type: ignore[no-any-return]


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController().select(internal_api="openblas")
