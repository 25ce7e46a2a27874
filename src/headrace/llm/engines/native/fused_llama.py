"""An optional speed-up: a Llama-family step in about half of transformers' operations.

A decode step's tensors are small, so its time goes to reading the weights and to the overhead of
each tensor operation. The step still uses the model's own modules and weights.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.llm.engines.native.decoder import BatchedDecoder
from headrace.llm.model.attention import Attention, Options
from headrace.llm.model.capabilities import declared_windows, most_agree, probe_tokens
from headrace.llm.model.packing import pack
from headrace.llm.model.parts import Model
from headrace.llm.model.tree_attention import TreeAttention
from headrace.log import ignoring

_FAMILY = {"LlamaModel", "MistralModel", "Qwen2Model", "Qwen3Model"}
_PROBE = [3, 4, 5, 6]
_MISMATCH_ERRORS = (AttributeError, RuntimeError, TypeError, ValueError)


@torch.inference_mode()
def fuse_if_possible(decoder: BatchedDecoder) -> None:
    """Give the decoder a fused body, if that gives the same output as the model's own.

    They are compared because a release of transformers may change the code that this imitates.
    """
    model = decoder.model
    if type(model.base_model).__name__ in _FAMILY:
        tree = pack(probe_tokens(model, [_PROBE]))
        tokens, positions, nodes = (
            torch.from_numpy(x).to(model.device)
            for x in (tree.tokens, tree.positions, np.stack(tree.paths))
        )
        attention = TreeAttention(tree, model.device)
        expected = decoder.body(tokens, positions, attention)[nodes]
        with ignoring(*_MISMATCH_ERRORS, because="the model's own forward pass can be used"):
            fused = FusedLlama(model)
            if most_agree(fused(tokens, positions, attention)[nodes], expected, model.dtype):
                decoder.body = fused


class FusedLlama:
    """A `Body` that bypasses the model's own `forward` methods."""

    def __init__(self, model: Model) -> None:
        self._body = model.base_model
        layers = enumerate(zip(self._body.layers, declared_windows(model), strict=True))
        self._layers = [_FusedLayer(module, index, window) for index, (module, window) in layers]

    def __call__(self, tokens: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        hidden = self._body.embed_tokens(tokens)
        cos, sin = self._body.rotary_emb(hidden, positions[:, None])
        # With the sign folded into the sines, RoPE's `rotate_half` is a single `roll`.
        sin = torch.cat([-sin[..., : sin.shape[-1] // 2], sin[..., sin.shape[-1] // 2 :]], -1)
        for layer in self._layers:
            layer.add_to(hidden, cos, sin, attention)
        normed: Tensor = self._body.norm(hidden)
        return normed


class _FusedLayer:
    """A decoder layer, with its submodules looked up in advance because even that is slow."""

    def __init__(self, module: Any, index: int, window: int | None) -> None:
        attn, mlp = module.self_attn, module.mlp
        self._index, self._head_dim = index, attn.head_dim
        self._options = Options(attn.scaling, window)
        self._q, self._k, self._v = attn.q_proj.forward, attn.k_proj.forward, attn.v_proj.forward
        self._out, self._down = attn.o_proj.forward, mlp.down_proj.forward
        self._gate, self._up = mlp.gate_proj.forward, mlp.up_proj.forward
        self._activation = mlp.act_fn.forward
        self._norms = _rms(module.input_layernorm), _rms(module.post_attention_layernorm)
        self._qk_norms = (_rms(attn.q_norm), _rms(attn.k_norm)) if hasattr(attn, "q_norm") else None

    def add_to(self, hidden: Tensor, cos: Tensor, sin: Tensor, attention: Attention) -> None:
        """Add this layer's output to the residual stream `hidden`, in place."""
        rows, head_dim = len(hidden), self._head_dim
        x = self._norms[0](hidden)
        q, k = self._q(x).view(rows, -1, head_dim), self._k(x).view(rows, -1, head_dim)
        v = self._v(x).view(1, rows, -1, head_dim).transpose(1, 2)
        if self._qk_norms:
            q, k = self._qk_norms[0](q), self._qk_norms[1](k)
        qk = torch.cat([q, k], 1)
        qk = torch.addcmul(qk * cos, qk.roll(head_dim // 2, -1), sin).transpose(0, 1)[None]
        q, k = qk.split_with_sizes([q.shape[1], k.shape[1]], 1)
        attended = attention.attend(self._index, q, k, v, self._options)
        hidden += self._out(attended.reshape(rows, -1))
        x = self._norms[1](hidden)
        hidden += self._down(self._activation(self._gate(x)).mul_(self._up(x)))


def _rms(norm: Any) -> Callable[[Tensor], Tensor]:
    """Return a transformers RMSNorm module as a single torch operation."""
    shape, weight, eps = norm.weight.shape, norm.weight, norm.variance_epsilon
    return lambda x: F.rms_norm(x, shape, weight, eps)
