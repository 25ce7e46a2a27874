"""Replacing the attention of transformers' own models, and the kernels that the replacements share.

The model keeps its own layers, norms and position encodings. Each forward pass is given an
`Attention` object, which the model's attention layers and recurrent layers call in turn. Importing
this module registers that dispatch with transformers.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from headrace.llm.model.cpu_kernels import onednn_is_faster
from headrace.llm.model.delta_net import DeltaNet, Inputs, delta_nets
from headrace.llm.model.parts import Model, is_multimodal

IMPLEMENTATION = "headrace"
_SCORES_AT_ONCE = 1 << 26
# The range in which a score may be rounded to 16 bits. Low ones seldom get any weight.
_ROUNDED_SCORES = -96, 32
# CUDA's kernel pads an unaligned mask at every call, and keeps each copy for the backward pass.
_MASK_ALIGNMENT = 16


class Options(NamedTuple):
    """How one layer turns the products of its queries and keys into weights."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    """As in Gemma 2: scores are squeezed to within this bound."""
    sinks: Tensor | None = None
    """As in gpt-oss: for each head, a score that takes part in the softmax and has no value."""

    @property
    def is_plain(self) -> bool:
        """Whether `scaled_dot_product_attention` can compute it."""
        return self.softcap is None and self.sinks is None


class Attention(ABC):
    """How tokens see earlier ones in one forward pass. All of the model's layers share it."""

    def __init__(self) -> None:
        self.windows: list[int | None] = []
        """The sliding window of each attention layer that has run so far."""
        self._layers: dict[torch.nn.Module, int] = {}

    def layer_index(self, module: torch.nn.Module, window: int | None) -> int:
        """Number layers as they first run. An index is stable when checkpointing reruns a layer."""
        if module not in self._layers:
            self._layers[module] = len(self.windows)
            self.windows.append(window)
        return self._layers[module]

    @abstractmethod
    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        """Map inputs of (1, heads, tokens, head_dim) to (1, tokens, heads, head_dim)."""

    @abstractmethod
    def recur(self, layer: DeltaNet, inputs: Inputs) -> Tensor:
        """Return a recurrent layer's output, of shape (tokens, heads, value_dim)."""


def replace_attention(model: Model) -> None:
    """Make the model need an `Attention`, until `set_attn_implementation` names another kind."""
    model.set_attn_implementation(IMPLEMENTATION)
    for module in delta_nets(model):
        module.forward = DeltaNet(module).forward


def run_body(model: Model, tokens: Tensor, positions: Tensor, attention: Attention) -> Tensor:
    """Run the model without its head on one row of tokens, and return their hidden states.

    Of a multimodal model only the text decoder runs, because the full model would mistake some
    sampled ids for image placeholders.
    """
    body = model.get_decoder() if is_multimodal(model.config) else model.base_model
    hidden: Tensor = body(
        input_ids=tokens[None],
        position_ids=positions[None],
        use_cache=False,
        headrace_attention=attention,
    ).last_hidden_state
    return hidden.flatten(0, 1)


def _dispatch(
    module: torch.nn.Module, q: Tensor, k: Tensor, v: Tensor, *_: Any, **given: Any
) -> tuple[Tensor, None]:
    if given.get("position_bias") is not None:
        raise NotImplementedError("its attention uses position_bias")
    attention: Attention = given["headrace_attention"]
    scale = given.get("scaling") or q.shape[-1] ** -0.5
    options = Options(scale, *map(given.get, ("sliding_window", "softcap", "s_aux")))
    layer = attention.layer_index(module, options.window)
    # Under autocast, rotary encoding leaves q and k in float32, and a norm may leave v so too.
    kind = q.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else v.dtype
    return attention.attend(layer, q.to(dtype), k.to(dtype), v.to(dtype), options), None


AttentionInterface.register(IMPLEMENTATION, _dispatch)


def additive_mask(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert a boolean mask once for all layers. Otherwise each would make and keep a copy."""
    *rows, length = allowed.shape
    padded = allowed.new_zeros(*rows, length + -length % _MASK_ALIGNMENT, dtype=dtype)
    return padded[..., :length].masked_fill_(~allowed, -torch.inf)


def can_share_key_heads(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether a flash kernel supports GQA here. Otherwise torch would materialise every score."""
    if q.device.type != "cuda":
        return q.device.type == "cpu"
    call = torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, True, True)
    return torch.backends.cuda.can_use_flash_attention(call)


def prefers_plain_products(q: Tensor) -> bool:
    """Whether `matmul` uses oneDNN here, while the fused kernel's own products would be slow."""
    return q.is_cpu and q.dtype == torch.bfloat16 and onednn_is_faster()


def masked_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, options: Options) -> Tensor:
    """Map inputs of (rows, heads, tokens, head_dim) to (rows, tokens, heads, head_dim).

    GPU kernels with a mask cannot share a key head, so its query heads form one sequence. The
    mask must be repeated to match, unless there is one query.
    """
    rows, _, tokens, width = q.shape
    folded = q.reshape(rows, k.shape[1], -1, width)
    if options.is_plain and not prefers_plain_products(q):
        output = F.scaled_dot_product_attention(folded, k, v, mask, scale=options.scale)
    else:
        output = _explicit_attention(folded, k, v, mask, options)
    return torch.unflatten(output, 2, (-1, tokens)).permute(0, 3, 1, 2, 4).flatten(2, 3)


def heads_as_rows(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Like `masked_attention` for one row on a CPU, with a mask that is not repeated.

    The CPU's backward pass gives each thread whole key heads, of which a model has few. Here every
    query head counts as one.
    """
    rows = q[0].unflatten(0, (k.shape[1], -1)).transpose(0, 1)
    k, v = (x.expand(len(rows), -1, -1, -1) for x in (k, v))
    output = F.scaled_dot_product_attention(rows, k, v, mask, scale=scale)
    return output.permute(2, 1, 0, 3).flatten(1, 2)[None]


def attention_scores(q: Tensor, k: Tensor, options: Options) -> Tensor:
    """Multiply scaled queries with keys, in float32 unless 16 bits are known to be enough.

    Biases in the keys, as in Qwen2, can add thousands to every score. Rounding would then erase
    the differences between them. Models with a cap or sinks were made for rounded scores.
    """
    if q.dtype == torch.float32 or not options.is_plain:
        return q @ k.mT
    if q.is_cpu:  # a GPU would have to stop for the check
        lowest, highest = (scores := q @ k.mT).detach().aminmax()
        if _ROUNDED_SCORES[0] < lowest.item() and highest.item() < _ROUNDED_SCORES[1]:
            return scores
    with torch.autocast(q.device.type, enabled=False):
        return q.float() @ k.float().mT


def attention_weights(parts: Sequence[Tensor], mask: Tensor, options: Options) -> Tensor:
    """Return the softmax of scaled scores, which are joined from `parts` of the keys.

    The mask covers the last part. Any sinks must already have one entry for each row of scores.
    """
    *scores, last = parts if options.is_plain else (x.float() for x in parts)
    if cap := options.softcap:
        *scores, last = (torch.tanh(x / cap) * cap for x in (*scores, last))
    scores.append(last + mask)
    if options.sinks is None:
        return (torch.cat(scores, -1) if len(scores) > 1 else scores[0]).softmax(-1)
    sinks = options.sinks.float().expand(*last.shape[:-1], 1)
    return torch.cat([*scores, sinks], -1).softmax(-1)[..., :-1]


def _explicit_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, options: Options) -> Tensor:
    """Compute the scores a slice of queries at a time, and again in the backward pass."""
    rows, heads, queries, _ = q.shape
    sinks = options.sinks
    if sinks is not None:
        sinks = sinks.view(heads, -1, 1).expand(-1, -1, queries * heads // len(sinks))
        sinks = sinks.reshape(heads, queries, 1)
    mask = mask.expand(*mask.shape[:-2], queries, -1)

    def attend(start: int, stop: int) -> Tensor:
        scores = attention_scores(q[:, :, start:stop] * options.scale, k, options)
        own = options if sinks is None else options._replace(sinks=sinks[:, start:stop])
        return attention_weights([scores], mask[..., start:stop, :], own).to(v.dtype) @ v

    size = max(_SCORES_AT_ONCE // (rows * heads * k.shape[2]), 1)
    slices = [(start, start + size) for start in range(0, queries, size)]
    if not torch.is_grad_enabled():
        return torch.cat([attend(*bounds) for bounds in slices], 2)
    return torch.cat([checkpoint(attend, *bounds, use_reentrant=False) for bounds in slices], 2)
