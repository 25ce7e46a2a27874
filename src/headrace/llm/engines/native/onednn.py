"""An optional speed-up for CPUs: linear layers that suit the few rows of a decode step.

`F.linear` repacks the whole weight at every call. With AVX-512, and on Arm, the weights are instead
kept in oneDNN's blocked layout. With only AVX2 that layout gains nothing, so there the rows are
packed, and the weights are read as they lie.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from headrace.llm.model.cpu_kernels import has_bfloat16, onednn_linear
from headrace.llm.model.lora import is_adapter
from headrace.llm.model.parts import Model, towers
from headrace.posix import return_free_memory

_TYPICAL_BATCH_SIZE = 32
_FEW_ROWS, _MANY_ROWS, _MKL_TILE = 24, 128, 16
_SMALL_WEIGHT, _HEAD_SIZED_WEIGHT = 1 << 16, 1 << 24


def supports(model: Model) -> bool:
    has_kernels = model.dtype == torch.float32 or (model.dtype == torch.bfloat16 and has_bfloat16())
    return bool(model.device.type == "cpu" and has_kernels and torch.backends.mkldnn.is_available())


def convert(model: Model, destinations: dict[str, Any]) -> None:
    """Change the model's linear layers, and point `destinations` at any that are replaced.

    LoRA's own layers are left alone, because PEFT reads their weights directly.
    """
    unused, is_blocked = towers(model), _has_blocked_layout()
    for name in [name for name, module in model.named_modules() if type(module) is nn.Linear]:
        if is_adapter(name) or f"{name}.".startswith(unused):
            continue
        linear = model.get_submodule(name)
        if is_blocked:
            model.set_submodule(name, layer := OneDnnLinear(linear))
            if f"{name}.weight" in destinations:
                destinations[f"{name}.weight"] = layer
        elif linear.weight.numel() > _SMALL_WEIGHT:
            # What follows these two is elementwise, and so is as fast on a transposed tensor.
            dense = not name.endswith(("gate_proj", "up_proj"))
            linear.forward = functools.partial(_weight_first, linear.weight, linear.bias, dense)
    return_free_memory()


def _has_blocked_layout() -> bool:
    return bool(torch.backends.cpu.get_cpu_capability() != "AVX2")


def _weight_first(weight: Tensor, bias: Tensor | None, dense: bool, x: Tensor) -> Tensor:
    """Compute the transposed product where that was measured to be faster."""
    rows = x.reshape(-1, x.shape[-1])
    count, is_head = len(rows), weight.numel() > _HEAD_SIZED_WEIGHT
    if 0 < count <= (_MANY_ROWS // 2 if is_head else _FEW_ROWS):
        product = onednn_linear(weight, rows.contiguous())
    elif 0 < count <= _MANY_ROWS and not count % _MKL_TILE and torch.get_num_threads() > 1:
        product = weight @ rows.T  # each thread then reads only its own part of the weight
    else:
        return F.linear(x, weight, bias)
    y = (product.T.contiguous() if dense else product.T).view(*x.shape[:-1], -1)
    return y if bias is None else y.add_(bias)


class OneDnnLinear(nn.Module):
    """A linear layer whose weight is in oneDNN's blocked layout."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.in_features, self.bias = linear.in_features, linear.bias
        self._reorder = torch.ops.mkldnn._reorder_linear_weight
        self._blocked = self._reorder(linear.weight.detach(), _TYPICAL_BATCH_SIZE)

    def forward(self, x: Tensor) -> Tensor:
        return onednn_linear(x, self._blocked, self.bias)

    def copy_(self, weight: Tensor) -> None:
        """Overwrite the weight. Allocating one at every step fragments the heap by gigabytes."""
        plain = weight.to("cpu", self._blocked.dtype)
        self._blocked.copy_(self._reorder(plain, _TYPICAL_BATCH_SIZE))

    def first_column(self) -> Tensor:
        unit = torch.eye(1, self.in_features, dtype=self._blocked.dtype)
        return onednn_linear(unit, self._blocked)[0]
