"""Adding each micro-batch's gradient to the weights' gradients in place, on a CPU.

Autograd would first make a new tensor of each weight's size. Without that, a small micro-batch
costs no more for each token than a large one, and needs far less memory. The gradients arrive only
in `.grad`, so this suits neither FSDP nor `torch.autograd.grad`.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from headrace.llm.model.parts import Model


def use_in(model: Model) -> None:
    """Change the linear layers of a float32 model. Freeze weights before this."""
    for layer in model.modules():
        if type(layer) is nn.Linear and layer.weight.requires_grad:
            layer.forward = functools.partial(_forward, layer)  # type: ignore[method-assign]


def use_in_embeddings(model: Model) -> None:
    """Change the embeddings, in any precision. Freeze weights before this."""
    for layer in model.modules():
        if isinstance(layer, nn.Embedding) and layer.weight.requires_grad:
            layer.sparse = True
            layer.weight.register_post_accumulate_grad_hook(_make_dense)


def _make_dense(weight: Tensor) -> None:
    """Later sparse gradients are added to a dense one in place, and AdamW needs it dense."""
    if weight.grad is not None and weight.grad.is_sparse:
        weight.grad = weight.grad.to_dense()


def _forward(layer: nn.Linear, x: Tensor) -> Tensor:
    linear: Any = _Linear.apply
    y: Tensor = linear(x.reshape(-1, x.shape[-1]), layer.weight).unflatten(0, x.shape[:-1])
    return y if layer.bias is None else y + layer.bias


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight = weight  # gradient checkpointing would return a saved one detached
        return x @ weight.T

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, None]:
        (x,), weight, (grad,) = ctx.saved_tensors, ctx.weight, grads
        if weight.grad is None:
            weight.grad = grad.T @ x
        else:
            weight.grad.addmm_(grad.T, x)
        return grad @ weight if ctx.needs_input_grad[0] else None, None
