"""The recurrent layers of Qwen3.5 and Qwen3-Next (gated DeltaNet), on packed tokens.

Such a layer convolves its last few inputs, and then updates a matrix for each head by the delta
rule. transformers' own `forward` assumes that a row is one sequence, so `DeltaNet` takes the layer
apart. It keeps the layer's weights, and its kernel for the delta rule.
"""

import functools
import sys
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from headrace.llm.model.packing import Chain, similar_lengths
from headrace.llm.model.parts import Model

SHORTEST_SHARED_CHAIN = 24
_PADDING_FOR_A_CALL = {True: 128, False: 4096}  # tokens, by whether the device is a CPU
_CPU_CHUNK = 32
_NORM_EPSILON = 1e-6


class State(NamedTuple):
    """What a layer carries from one token to the next. A batch adds a first dimension."""

    recent: Tensor
    """The convolution's last inputs, of shape (kernel - 1, channels)."""
    memory: Tensor
    """In float32, of shape (heads, key_dim, value_dim)."""


class Inputs(NamedTuple):
    """A layer's projections of its tokens."""

    mixed: Tensor
    """Queries, keys and values before the convolution, of shape (tokens, channels)."""
    log_decay: Tensor
    beta: Tensor
    """The delta rule's learning rate. Like `log_decay`, it has the shape (tokens, heads)."""


def delta_nets(model: Model) -> list[nn.Module]:
    return [
        module
        for module in model.modules()
        if type(module).__name__.endswith("GatedDeltaNet")
        and (hasattr(module, "in_proj_qkv") or hasattr(module, "in_proj_qkvz"))
    ]


class DeltaNet:
    """One gated DeltaNet layer, whose `forward` leaves the order of tokens to an `Attention`."""

    def __init__(self, module: Any) -> None:
        self._module = module
        # Either is flash-linear-attention's kernel if that is installed.
        self._delta_rule = getattr(module, "chunk_gated_delta_rule", None) or (
            sys.modules[type(module).__module__].torch_chunk_gated_delta_rule
        )

    def forward(self, hidden_states: Tensor, *others: Any, **options: Any) -> Any:
        layer = self._module
        if "headrace_attention" not in options:
            return type(layer).forward(layer, hidden_states, *others, **options)
        if hasattr(layer, "in_proj_qkv"):
            projections = layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_b, layer.in_proj_a
            mixed, gate, b, a = (project(hidden_states) for project in projections)
        else:
            both = layer.in_proj_qkvz(hidden_states), layer.in_proj_ba(hidden_states)
            q, k, v, gate, b, a = layer.fix_query_key_value_ordering(*both)
            mixed = torch.cat([x.flatten(2) for x in (q, k, v)], -1)
        log_decay = -layer.A_log.float().exp() * F.softplus(a.float() + layer.dt_bias)
        inputs = Inputs(*(x.flatten(0, 1) for x in (mixed, log_decay, b.sigmoid())))
        output = options["headrace_attention"].recur(self, inputs)
        output = layer.norm(output.flatten(0, 1), gate.reshape(-1, layer.head_v_dim))
        return layer.out_proj(output.view(*hidden_states.shape[:2], -1))

    def empty_state(self, like: Tensor) -> State:
        layer = self._module
        heads = layer.num_v_heads, layer.head_k_dim, layer.head_v_dim
        recent = like.new_zeros(layer.conv_kernel_size - 1, layer.conv_dim)
        return State(recent, like.new_zeros(heads, dtype=torch.float32))

    def scan(self, inputs: Inputs, lengths: Tensor, before: State) -> tuple[Tensor, State]:
        """Read a batch of padded sequences. Returns their outputs, and their states at the end."""
        mixed, log_decay, beta = inputs
        steps = torch.arange(mixed.shape[1], device=mixed.device)
        is_padding = (steps >= lengths[:, None])[..., None]
        window = torch.cat([before.recent, mixed], 1)
        on_cpu = mixed.device.type == "cpu"
        output, memory = self._delta_rule(
            *self._convolved(window),
            g=log_decay.masked_fill(is_padding, 0),
            beta=beta.masked_fill(is_padding, 0),
            initial_state=before.memory,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            **({"chunk_size": min(_CPU_CHUNK, len(steps))} if on_cpu else {}),
        )
        last = lengths[:, None] + torch.arange(before.recent.shape[1], device=mixed.device)
        recent = window.gather(1, last[..., None].expand_as(before.recent))
        return output, State(recent, memory.float())

    def step(self, inputs: Inputs, state: State) -> Tensor:
        """Read one token for each row of `state`, which is updated in place."""
        window = torch.cat([state.recent, inputs.mixed[:, None]], 1)
        state.recent.copy_(window[:, 1:])
        q, k, v = (x[:, 0].float() for x in self._convolved(window))
        both = torch.stack([q, k], 2)
        both *= both.square().sum(-1, keepdim=True).add_(_NORM_EPSILON).rsqrt_()
        q, k = both.unbind(2)
        decay = inputs.log_decay.exp()[..., None, None]
        # One pass over the old memory gives what both the query and the key read from it.
        by_query, by_key = (both @ state.memory).mul_(decay).unbind(2)
        change = (v - by_key).mul_(inputs.beta[..., None])
        state.memory.mul_(decay).addcmul_(k[..., None], change[..., None, :])
        output = torch.addcmul(by_query, (q * k).sum(-1, keepdim=True), change)
        return output.mul_(q.shape[-1] ** -0.5).to(inputs.mixed.dtype)

    def _convolved(self, window: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return queries, keys and values, each of shape (rows, tokens, heads, width)."""
        layer, conv = self._module, self._module.conv1d
        taps = conv.weight[:, 0].T.contiguous()
        length = window.shape[1] - len(taps) + 1
        terms = ((window[:, at : at + length], tap) for at, tap in enumerate(taps))
        total = functools.reduce(lambda x, term: x.addcmul(*term), terms, taps.new_zeros(()))
        total = F.silu(total if conv.bias is None else total + conv.bias).to(window.dtype)
        q, k, v = total.split([layer.key_dim, layer.key_dim, layer.value_dim], -1)
        q, k = (x.unflatten(-1, (-1, layer.head_k_dim)) for x in (q, k))
        if (copies := layer.num_v_heads // layer.num_k_heads) > 1:
            q, k = (x[:, :, :, None].expand(-1, -1, -1, copies, -1).flatten(2, 3) for x in (q, k))
        return q, k, v.unflatten(-1, (-1, layer.head_v_dim))


class ChainScan:
    """A plan for reading packed tokens along chains, in padded batches. All layers share it."""

    def __init__(self, chains: Sequence[Chain], tokens: int, device: torch.device) -> None:
        self._chains = chains
        self._batches: list[tuple[list[int], Tensor, Tensor]] = []
        """For each call: its chains, their padded nodes, and their lengths."""
        places, filled = np.empty(tokens, np.int64), 0
        by_level = sorted(range(len(chains)), key=lambda index: chains[index].level)
        for _, group in groupby(by_level, lambda index: chains[index].level):
            level = list(group)
            lengths = [len(chains[index].nodes) for index in level]
            for batch in similar_lengths(lengths, _PADDING_FOR_A_CALL[device.type == "cpu"]):
                nodes = np.zeros((len(batch), lengths[batch[0]]), np.int64)
                for row, at in zip(nodes, batch, strict=True):
                    row[: lengths[at]] = own = chains[level[at]].nodes
                    places[own] = filled + np.arange(len(own))
                    filled += len(row)
                sizes = torch.tensor([lengths[at] for at in batch], device=device)
                indices = [level[at] for at in batch]
                self._batches.append((indices, torch.from_numpy(nodes).to(device), sizes))
        self._places = torch.from_numpy(places).to(device)

    def __len__(self) -> int:
        return len(self._chains)

    def run(
        self, layer: DeltaNet, inputs: Inputs, starts: Sequence[State | None]
    ) -> tuple[Tensor, list[State]]:
        """Return each token's output, and each chain's last state.

        `starts` has the first state of each chain that has no parent, or None for an empty one.
        """
        outputs, ends, empty = [], dict[int, State](), layer.empty_state(inputs.mixed)
        for indices, nodes, lengths in self._batches:
            before = [ends.get(self._chains[at].parent) or starts[at] or empty for at in indices]
            padded = (x.index_select(0, nodes.flatten()).unflatten(0, nodes.shape) for x in inputs)
            stacked = State(*map(torch.stack, zip(*before, strict=True)))
            output, after = layer.scan(Inputs(*padded), lengths, stacked)
            outputs.append(output.flatten(0, 1))
            ends |= zip(indices, map(State, *after), strict=True)
        in_order = torch.cat(outputs).index_select(0, self._places)
        return in_order, [ends[index] for index in range(len(ends))]
