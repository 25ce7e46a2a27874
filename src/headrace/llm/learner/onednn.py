"""An optional speed-up for AMD's CPUs: float32 linear layers whose three products use oneDNN.

torch gives those to MKL, which takes about twice as long on an AMD CPU that has AVX-512.
"""

import functools
import os
from typing import Any

import torch
from torch import Tensor, nn

from headrace.llm.model.cpu_kernels import onednn_is_faster, onednn_linear
from headrace.llm.model.parts import Model

_SMALLEST_SIDE = 128  # below this, the call costs more than it saves
# Each new number of tokens gets new kernels, and the usual 1,024 of them take 600 MB.
_KERNELS_KEPT = "128"


def is_faster(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cpu" and dtype == torch.float32 and onednn_is_faster()


def use_in(model: Model) -> None:
    """Change how the model's linear layers compute. Their parameters and names stay as they are."""
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, _KERNELS_KEPT)
    for layer in model.modules():
        if type(layer) is nn.Linear and min(layer.weight.shape) >= _SMALLEST_SIDE:
            layer.forward = functools.partial(_forward, layer)  # type: ignore[method-assign]


def _forward(layer: nn.Linear, x: Tensor) -> Tensor:
    if not x.numel():  # oneDNN refuses an empty matrix, such as an unused expert's
        return nn.functional.linear(x, layer.weight, layer.bias)
    linear: Any = _Linear.apply
    y: Tensor = linear(x.reshape(-1, x.shape[-1]), layer.weight).unflatten(0, x.shape[:-1])
    return y if layer.bias is None else y + layer.bias


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return onednn_linear(x, weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (x, weight), (grad,) = ctx.saved_tensors, grads
        return (
            onednn_linear(grad, weight.T) if ctx.needs_input_grad[0] else None,
            onednn_linear(grad.T, x.contiguous().T) if ctx.needs_input_grad[1] else None,
        )
