"""The built-in networks with memory: an LSTM or a GRU before each of the two MLPs."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from headrace.gym.envs.codec import SpaceCodec
from headrace.gym.models.networks import BuiltInNetwork

_WIDTH_WITHOUT_HIDDEN_LAYERS = 64


class Sequences(NamedTuple):
    """Runs of consecutive steps. None of them crosses the end of an episode."""

    rows: Tensor
    """For each sequence, the batch's row at each of its steps, and then -1."""
    states: Tensor
    """The recurrent state before each sequence's first step."""

    def select(self, which: Tensor) -> "Sequences":
        rows = self.rows[which]
        return Sequences(rows[:, (rows >= 0).any(0)], self.states[which])

    @property
    def steps(self) -> Tensor:
        """The rows of all the steps, by sequence and then by time."""
        return self.rows[self.rows >= 0]


class Memory(nn.Module):
    """One recurrent layer. Its state is one vector: the output, and then an LSTM's cell."""

    def __init__(self, kind: str, inputs: int, width: int) -> None:
        super().__init__()
        self.rnn = (nn.LSTM if kind == "lstm" else nn.GRU)(inputs, width, batch_first=True)
        self.state_size = 2 * width if kind == "lstm" else width
        for name, parameter in self.rnn.named_parameters():
            (nn.init.zeros_ if name.startswith("bias") else nn.init.orthogonal_)(parameter)

    def forward(self, padded: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs for (sequences, time, inputs), and the states after the last step."""
        if isinstance(self.rnn, nn.GRU):
            outputs, h = self.rnn(padded, states[None].contiguous())
            return outputs, h[0]
        outputs, (h, c) = self.rnn(padded, tuple(s[None].contiguous() for s in states.chunk(2, 1)))
        return outputs, torch.cat([h[0], c[0]], 1)

    def step(self, inputs: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """Take one step. Plain operations are quicker for that, and export to any runtime."""
        w_input, w_hidden, b_input, b_hidden = self.rnn.parameters()
        h = states[:, : self.rnn.hidden_size]
        from_input, from_hidden = (
            F.linear(inputs, w_input, b_input),
            F.linear(h, w_hidden, b_hidden),
        )
        if isinstance(self.rnn, nn.GRU):
            (r_x, z_x, n_x), (r_h, z_h, n_h) = from_input.chunk(3, 1), from_hidden.chunk(3, 1)
            n = (n_x + (r_x + r_h).sigmoid() * n_h).tanh()
            h = n + (z_x + z_h).sigmoid() * (h - n)
            return h, h
        i, f, g, o = (from_input + from_hidden).chunk(4, 1)
        c = f.sigmoid() * states[:, self.rnn.hidden_size :] + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return h, torch.cat([h, c], 1)


class RecurrentNetwork(BuiltInNetwork):
    """Each MLP sees the observation and its own memory. A state has the policy's half first."""

    def __init__(self, codec: SpaceCodec, hidden: list[int], activation: str, kind: str) -> None:
        width = hidden[0] if hidden else _WIDTH_WITHOUT_HIDDEN_LAYERS
        super().__init__(codec, hidden, activation, further_inputs=width)
        self.policy_memory = Memory(kind, self.feature_count, width)
        self.value_memory = Memory(kind, self.feature_count, width)
        self.state_size = 2 * self.policy_memory.state_size

    def policy_step(self, features: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits and means, and the next states. Both states are the policy's alone."""
        remembered, states = self.policy_memory.step(features, states)
        return self.policy(torch.cat([features, remembered], 1)), states

    def step(self, inputs: list[Tensor], states: Tensor) -> tuple[Tensor, Tensor]:
        """Like `policy_step`, for whole states: the learner needs the value's to start from."""
        features, (for_policy, for_value) = self.features(inputs), states.chunk(2, 1)
        outputs, for_policy = self.policy_step(features, for_policy)
        return outputs, torch.cat([for_policy, self.value_memory.step(features, for_value)[1]], 1)

    def unroll(self, features: Tensor, sequences: Sequences) -> tuple[Tensor, Tensor, Tensor]:
        """Return the outputs and values for `features`, which are in the order of `steps`.

        The third result is the states afterwards, which are right only for unpadded sequences.
        """
        is_step = sequences.rows >= 0
        padded = features.new_zeros(*is_step.shape, features.shape[1]).index_put(
            [is_step], features
        )
        results, states = [], []
        parts = (self.policy_memory, self.policy), (self.value_memory, self.value)
        for (memory, mlp), before in zip(parts, sequences.states.chunk(2, 1), strict=True):
            remembered, after = memory(padded, before)
            results.append(mlp(torch.cat([features, remembered[is_step]], 1)))
            states.append(after)
        return results[0], results[1].view(-1), torch.cat(states, 1)
