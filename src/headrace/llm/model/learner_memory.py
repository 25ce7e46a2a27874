"""Estimating the peak tensor memory of one learner, from the model's shapes alone.

A test compares the estimate with a count of the learner's real allocations, made on fake tensors.
"""

from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from headrace.config.llm import LLMConfig
from headrace.llm.learner.batches import room_beside
from headrace.llm.model import lora
from headrace.llm.model.capabilities import cannot_pack
from headrace.llm.model.delta_net import delta_nets
from headrace.llm.model.logprobs import rows_at_once
from headrace.llm.model.parts import Model, experts, text_layers, text_parameters
from headrace.llm.model.tree_attention import block_size

_FLOAT32 = 4
_LOGIT_COPIES = 3  # logits, logprobs and probabilities
_LOGIT_COPIES_ON_A_CPU = 2  # it has only a few rows of logprobs at once
_EAGER_SCORE_BYTES = 6  # saved per attention score; about twice that while it is computed
_RECURRENT_STATES = 14  # float32 copies of its values that a scan in plain torch keeps


@dataclass(frozen=True)
class _Layer:
    """A decoder layer's sizes, in elements. The sizes of activations are for one token."""

    parameters: int
    linear: dict[str, tuple[int, int]]
    """The input and output sizes of each linear layer, by name."""
    norms: int
    head_norms: int
    """The size of the norms on queries, keys and values, which do not read the residual stream."""
    queries: int
    keys_and_values: int
    gated: int
    """The width of its feed-forward blocks, including the experts that a token is routed to."""
    routed: int
    """The number of experts that a token is routed to."""
    recurrent: int
    """The width of its recurrent state's output. 0 for an attention layer."""


@dataclass(frozen=True)
class _Pass:
    """The sizes of a micro-batch, in tokens."""

    tokens: int
    prefix: int = 0
    depth: int = 0
    """The length of the longest sequence in the tree. 0 for one sequence, which needs no mask."""


@dataclass(frozen=True)
class LearnerBytes:
    """One learner's memory, in bytes on its device unless a field says otherwise."""

    resting: int
    """The memory in use between steps."""
    peak: int
    on_host: int
    """The host memory for the optimizer's moments, if they are offloaded."""
    trained: int
    """The number of trained parameters, on all ranks together."""


class ModelShapes:
    """The sizes that a model's memory depends on, read from its modules on the meta device."""

    def __init__(self, model: Model) -> None:
        text = model.config.get_text_config()
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        self.vocabulary, self.hidden = map(int, embedding.weight.shape)
        self.is_tied = head is None or head.weight is embedding.weight
        self.parameters: int = sum(p.numel() for p in model.parameters())
        self.text_parameters = sum(p.numel() for _, p in text_parameters(model))
        self.heads: int = getattr(text, "num_attention_heads", None) or 1
        self.has_experts = bool(experts(model))
        self.packs = not cannot_pack(model)
        self.is_eager = model.config._attn_implementation == "eager" and not self.packs
        routed = getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", None)
        self.layers = [_measure(layer, self.hidden, routed or 0) for layer in text_layers(model)]
        measured = sum(layer.keys_and_values for layer in self.layers)
        self.kv_per_token = measured or 2 * self.hidden * len(self.layers)
        """The number of elements in one token's keys and values, over all layers."""
        nets: list[Any] = delta_nets(model)
        self.state_bytes = _FLOAT32 * sum(
            net.value_dim * net.head_k_dim + net.conv_dim * net.conv_kernel_size for net in nets
        )
        """The size of one sequence's state in the recurrent layers that can be batched."""


def learner_bytes(
    model: ModelShapes, llm: LLMConfig, prompt: int, itemsize: int, ranks: int, *, on_cpu: bool
) -> LearnerBytes:
    """Estimate for prompts of `prompt` tokens and completions of the greatest length.

    `itemsize` is the size in bytes of the dtype that the learner computes in.
    """
    adapter = llm.lora_rank * sum(i + o for layer in model.layers for i, o in _adapted(layer, llm))
    trained = adapter or model.text_parameters
    weights = model.parameters * (itemsize if llm.lora_rank and ranks == 1 else _FLOAT32)
    reference = model.parameters * itemsize if llm.kl_coef and not adapter else 0
    moments = 2 * _FLOAT32 * trained // ranks
    on_host = moments if llm.offload_optimizer and not on_cpu else 0
    resting = (weights + adapter * _FLOAT32 + reference) // ranks + moments - on_host
    memory = _PassMemory(model, llm, itemsize, is_sharded=ranks > 1, on_cpu=on_cpu)
    working = max(map(memory.peak, _largest_passes(model, llm, prompt)))
    peak = resting + _FLOAT32 * trained // ranks + working
    return LearnerBytes(resting=resting, peak=peak, on_host=on_host, trained=trained)


def _largest_passes(model: ModelShapes, llm: LLMConfig, prompt: int) -> list[_Pass]:
    """Return the candidates for the peak: one sequence, a full tree, and a shared prefix."""
    new, budget = llm.max_new_tokens, llm.micro_batch_tokens
    passes, group = [_Pass(prompt + new)], prompt + llm.group_size * new
    if model.packs and budget > prompt + new:
        passes.append(_Pass(min(budget, llm.groups_per_step * group), 0, prompt + new))
    if model.packs and group > budget:
        tokens = min(max(room_beside(prompt, budget), new), group - prompt)
        is_single = prompt <= tokens < 2 * new
        passes.append(_Pass(new if is_single else tokens, prompt, 0 if is_single else prompt + new))
    return passes


class _PassMemory:
    """The memory of a forward and backward pass, apart from weights, gradients and optimizer."""

    def __init__(
        self, model: ModelShapes, llm: LLMConfig, itemsize: int, *, is_sharded: bool, on_cpu: bool
    ):
        self._model, self._llm, self._itemsize = model, llm, itemsize
        self._is_sharded, self._on_cpu = is_sharded, on_cpu
        # Under autocast, float32 weights make the residual stream float32 and are cast at each use.
        casts = itemsize < _FLOAT32 and not (llm.lora_rank or is_sharded)
        self._stream = _FLOAT32 if casts else itemsize
        self._cast = itemsize if casts else 0
        """The bytes that casting adds for each weight."""

    def peak(self, size: _Pass) -> int:
        """Return the largest of the peaks in the head, in a layer, and in the embedding."""
        model, llm, itemsize = self._model, self._llm, self._itemsize
        tokens, head = size.prefix + size.tokens, model.vocabulary * model.hidden
        layers = [self._saved_by_layer(layer, size) for layer in model.layers]
        saved = self._masks(size) + 2 * size.prefix * model.kv_per_token * itemsize
        saved += tokens * model.hidden * (2 * _FLOAT32 + itemsize)  # by the last norm
        if llm.gradient_checkpointing:
            saved += tokens * model.hidden * self._stream * len(layers)
            in_layer = saved + max(layers, default=0)
        else:
            in_layer = saved = saved + sum(layers)
        in_layer += max(map(self._backward, model.layers), default=0) * tokens + self._scores(size)
        rows = rows_at_once(model.vocabulary, llm.micro_batch_tokens, on_cpu=self._on_cpu)
        copies = _LOGIT_COPIES_ON_A_CPU if self._on_cpu else _LOGIT_COPIES
        logits = min(rows, size.tokens) * model.vocabulary * copies * _FLOAT32
        in_head = saved + logits + head * self._cast
        if llm.lora_rank:  # the head and the embedding are frozen
            return max(in_head, in_layer) + self._gathered()
        # A tied head's gradient waits for the embedding's.
        waiting = head * self._stream if model.is_tied else 0
        in_embedding = waiting + head * (_FLOAT32 + itemsize)
        return max(in_head + head * itemsize, in_layer + waiting, in_embedding) + self._gathered()

    def _saved_by_layer(self, layer: _Layer, size: _Pass) -> int:
        """Return the bytes that a layer saves for the backward pass."""
        hidden, rank, itemsize = self._model.hidden, self._llm.lora_rank, self._itemsize
        if rank:
            inputs = sum(n + rank for n, _ in _adapted(layer, self._llm))
        elif self._cast:
            inputs = sum(n for n, _ in layer.linear.values())
        else:  # layers that read one norm's output share it
            inputs = 2 * hidden + sum(n for n, _ in layer.linear.values() if n != hidden)
        token = itemsize * (inputs + 3 * layer.gated + 2 * layer.routed * hidden)
        token += _FLOAT32 * (layer.norms + layer.head_norms + layer.recurrent * _RECURRENT_STATES)
        token += itemsize * layer.queries * (2 if size.depth or rank else 1)
        if not rank:  # for the gradients of the norms' own weights
            token += layer.norms * self._stream + layer.head_norms * itemsize
        total = (size.prefix + size.tokens) * token + (self._scores(size) if layer.queries else 0)
        total += self._keys(size) * layer.keys_and_values * itemsize
        return total + layer.parameters * self._cast * (2 if size.prefix else 1)

    def _backward(self, layer: _Layer) -> int:
        """Return the bytes of one token's activation gradients that exist at once."""
        return 2 * self._itemsize * layer.gated + 2 * _FLOAT32 * self._model.hidden

    def _keys(self, size: _Pass) -> int:
        """Return how many keys attention saves, counting each block's copy of its ancestors."""
        if not size.depth:
            return size.tokens + 2 * size.prefix
        blocks = -(-size.tokens // block_size(size.depth, on_cpu=self._on_cpu))
        ancestors = (size.prefix + size.depth) // 2
        return size.tokens + 2 * size.prefix + (blocks - 1) * ancestors

    def _masks(self, size: _Pass) -> int:
        if not size.depth:
            return 0
        block = min(block_size(size.depth, on_cpu=self._on_cpu), size.tokens)
        groups = max(2 * x.queries // (x.keys_and_values or 1) for x in self._model.layers)
        return groups * block * (self._keys(size) - size.prefix) * self._itemsize

    def _scores(self, size: _Pass) -> int:
        model = self._model
        return model.heads * size.tokens**2 * _EAGER_SCORE_BYTES if model.is_eager else 0

    def _gathered(self) -> int:
        """Return what FSDP unshards: two layers and all outside the layers, with gradients."""
        sizes = [layer.parameters for layer in self._model.layers]
        unsharded = self._model.parameters - sum(sizes) + 2 * max(sizes, default=0)
        gradient = 0 if self._llm.lora_rank else _FLOAT32
        return unsharded * (self._itemsize + gradient) if self._is_sharded else 0


def _adapted(layer: _Layer, llm: LLMConfig) -> list[tuple[int, int]]:
    """Return the input and output sizes of the linear layers that LoRA would adapt."""
    names = llm.lora_targets
    return [sizes for name, sizes in layer.linear.items() if not names or lora.leaf(name) in names]


def _measure(layer: nn.Module, hidden: int, routed: int) -> _Layer:
    linear = {
        name: (m.nx, m.nf) if isinstance(m, Conv1D) else (m.in_features, m.out_features)
        for name, m in layer.named_modules()
        if isinstance(m, nn.Linear | Conv1D)
    }

    def inputs(*leaves: str) -> int:
        return sum(sizes[0] for name, sizes in linear.items() if lora.leaf(name) in leaves)

    def outputs(*leaves: str) -> int:
        return sum(sizes[1] for name, sizes in linear.items() if lora.leaf(name) in leaves)

    is_recurrent = any(isinstance(module, nn.Conv1d) for module in layer.modules())
    queries = 0 if is_recurrent else inputs("o_proj") or hidden
    keys = outputs("k_proj", "kv_b_proj") + (outputs("v_proj") or outputs("k_proj"))
    keys = keys or (0 if "o_proj" in map(lora.leaf, linear) else 2 * queries)
    gated = inputs("down_proj") or max((n for n, _ in linear.values() if n > hidden), default=0)
    # A depthwise convolution's kernel has three dimensions too, but its second is 1.
    stacks = [p for p in layer.parameters() if p.dim() == 3 and p.shape[1] != 1]
    # An expert has three matrices, each of `hidden` by its own width.
    expert = sum(stack[0].numel() for stack in stacks) // (3 * hidden)
    norms = {name: m for name, m in layer.named_modules() if "Norm" in type(m).__name__}
    of_heads = {"q_norm": queries, "k_norm": keys // 2, "v_norm": keys // 2}
    plain = [norm for name, norm in norms.items() if lora.leaf(name) not in of_heads]
    return _Layer(
        parameters=sum(p.numel() for p in layer.parameters()),
        linear=linear,
        norms=sum(weight.numel() for norm in plain for weight in norm.parameters()),
        head_norms=sum(of_heads.get(lora.leaf(name), 0) for name in norms),
        queries=queries,
        keys_and_values=keys,
        gated=gated + routed * expert * 4 // 3,  # an expert's last input is not in `linear`
        routed=routed if stacks else 0,
        recurrent=inputs("out_proj") if is_recurrent else 0,
    )
