"""Detecting which fast paths a model supports, by comparing their logits with its own."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.llm.model.attention import replace_attention
from headrace.llm.model.delta_net import delta_nets
from headrace.llm.model.logprobs import head
from headrace.llm.model.packing import pack
from headrace.llm.model.parts import Model
from headrace.llm.model.tree_attention import TreeAttention
from headrace.log import logger

# These pack into a fork and a second root. State that bypasses attention would leak between them.
_PROBE = [[3, 4, 5, 6], [3, 4, 7, 8], [9, 5, 4, 3]]
_TRIALS = {torch.float32: 1, torch.bfloat16: 5, torch.float16: 5}
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1, torch.float16: 0.02}
_PLAIN_LAYERS = {"full_attention", "sliding_attention"}
_RECURRENT_LAYER = "linear_attention"


@dataclass(frozen=True)
class Capabilities:
    """The fast paths that give the same logits as the model's own forward pass."""

    separate_head: bool
    """Whether `head` gives the logits from the base model's output, so that they can be chunked."""
    no_packing: str | None
    """Why sequences cannot be packed, or None if they can."""


def agrees(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Whether rounding in `dtype` could explain the difference."""
    return bool((actual - expected).norm() < _TOLERANCE[dtype] * expected.norm())


def most_agree(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Compare the outputs for `probe_tokens`, which lie in that order along the first dimension.

    On some inputs, a trained model turns a 16-bit rounding error into quite another output, so one
    trial that differs proves nothing.
    """
    trials = _TRIALS[dtype]
    pairs = zip(actual.chunk(trials), expected.chunk(trials), strict=True)
    return sum(agrees(*pair, dtype) for pair in pairs) > trials / 2


def probe_tokens(model: Model, sequences: list[list[int]]) -> list[list[int]]:
    """Repeat the sequences for each trial, moved to another part of the vocabulary."""
    stride = max(model.config.get_text_config().vocab_size // 100, 1)
    shifts = [stride * (trial + 1) for trial in range(_TRIALS[model.dtype])]
    return [[token + shift for token in tokens] for shift in shifts for tokens in sequences]


@torch.no_grad()
def enable_fast_paths(model: Model) -> Capabilities:
    """Probe the model, and switch it to Headrace's attention if that reproduces its logits."""
    probe = probe_tokens(model, _PROBE)
    tokens = torch.tensor(probe, device=model.device)
    hidden: list[Tensor] = []
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # transformers' default kernel leaves the cap out
    with model.base_model.register_forward_hook(lambda _, __, output: hidden.append(output[0])):
        expected = model(input_ids=tokens, use_cache=False).logits.float()

    def problem_with(attempt: Callable[[], Tensor]) -> str | None:
        try:
            same = most_agree(attempt(), expected, model.dtype)
        except Exception as error:
            logger.debug(f"the model failed the {attempt.__name__} probe", exc_info=True)
            return str(error) if type(error) is NotImplementedError else repr(error)
        return None if same else "packing changes its output"

    def unpacked() -> Tensor:
        return head(model, hidden[0] if hidden else model.base_model(input_ids=tokens)[0])

    def packed() -> Tensor:
        tree = pack(probe)
        attention = TreeAttention(tree, model.device)
        logits = head(model, attention.run(model))
        if [window or None for window in attention.windows] != declared_windows(model):
            raise NotImplementedError("its attention layers differ from what its config declares")
        return torch.stack([logits[path] for path in tree.paths])

    if problem_with(unpacked):
        return Capabilities(separate_head=False, no_packing="its head is more than a linear layer")
    if not (reason := cannot_pack(model)):
        original = model.config._attn_implementation
        replace_attention(model)
        if reason := problem_with(packed):
            model.set_attn_implementation(original)
    return Capabilities(separate_head=True, no_packing=reason)


def cannot_pack(model: Model) -> str | None:
    """Return a reason against packing that needs no weights. A short probe could miss some."""
    config = model.config.get_text_config()
    known = _PLAIN_LAYERS
    if delta_nets(model):
        known = known | {_RECURRENT_LAYER}
    elif getattr(model, "_is_stateful", False):
        return "it has recurrent state"
    if others := set(getattr(config, "layer_types", None) or ()) - known:
        return f"it has {min(others)} layers"
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None)
    if "longrope" in str(rope):
        return "its position encoding depends on the longest sequence in a batch"
    if not model._can_set_attn_implementation():
        return "its attention cannot be replaced"
    return None


def declared_windows(model: Model) -> list[int | None]:
    """Return each attention layer's sliding window according to the config, or None.

    Some models apply their window only through a mask, which packing does not build. Those show up
    as a difference between this list and the windows that reach `Attention`.
    """
    config = model.config.get_text_config()
    window = getattr(config, "sliding_window", None) or None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    attending = [kind for kind in kinds if kind != _RECURRENT_LAYER]
    return [window if kind == "sliding_attention" else None for kind in attending]
