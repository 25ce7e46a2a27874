"""The networks that map observations to logits or means, and to values: built in, or a user's."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor, nn

from headrace.errors import InputError
from headrace.gym.envs.codec import SpaceCodec
from headrace.gym.envs.leaves import ImageLayout, Leaf
from headrace.gym.envs.spaces import nest

_ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "silu": nn.SiLU}
_IMAGE_FEATURES = 256
# Each layer is (channels, kernel, stride, padding). The large CNN is DQN's (Mnih et al., 2015).
_LARGE_CNN = [(32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)]
_SMALL_CNN = [(16, 3, 1, 1), (32, 3, 2, 1)]
_LARGE_CNN_MIN_SIDE = 36


class BuiltInNetwork(nn.Module):
    """Separate policy and value MLPs, which share one CNN for each image in the observation."""

    def __init__(
        self, codec: SpaceCodec, hidden: list[int], activation: str, further_inputs: int = 0
    ) -> None:
        super().__init__()
        self._leaves = codec.leaves
        self.cnns = nn.ModuleList(_CNN(leaf.image) for leaf in self._leaves if leaf.image)
        widths = (_IMAGE_FEATURES if leaf.kind == "image" else leaf.width for leaf in self._leaves)
        self.feature_count = sum(widths)
        sizes = [self.feature_count + further_inputs, *hidden]
        # A small gain in the last layer makes the initial policy close to uniform.
        self.policy = _mlp(sizes, codec.actions.outputs, activation, last_gain=0.01)
        self.value = _mlp(sizes, 1, activation, last_gain=1)

    def encode(self, leaves: list[Tensor]) -> list[Tensor]:
        """Return one flat tensor, then the images. It uses no weights, so it runs once a batch."""
        pairs = list(zip(self._leaves, leaves, strict=True))
        flat = [_flatten(leaf, rows) for leaf, rows in pairs if leaf.kind != "image"]
        images = [rows for leaf, rows in pairs if leaf.kind == "image"]
        return [*([torch.cat(flat, 1)] if len(flat) > 1 else flat), *images]

    def policy_outputs(self, inputs: list[Tensor]) -> Tensor:
        """Return the logits or means alone, without the cost of the value network."""
        return _run(self.policy, self.features(inputs))

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, Tensor]:
        features = self.features(inputs)
        return _run(self.policy, features), _run(self.value, features).view(-1)

    def features(self, inputs: list[Tensor]) -> Tensor:
        if not (count := len(self.cnns)):
            return inputs[0]
        images = [cnn(rows) for cnn, rows in zip(self.cnns, inputs[-count:], strict=True)]
        return torch.cat([*inputs[:-count], *images], 1)


class CustomNetwork(nn.Module):
    """An adapter for the user's `gym.model`, which gets observations nested as in their space."""

    def __init__(self, codec: SpaceCodec, module: object) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise InputError(f"gym.model built a {type(module).__name__}, not a torch.nn.Module")
        self.module = module
        self._codec = codec

    def encode(self, leaves: list[Tensor]) -> list[Tensor]:
        return leaves

    def policy_outputs(self, inputs: list[Tensor]) -> Tensor:
        return self.forward(inputs)[0]

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, Tensor]:
        leaves = (rows.float() if rows.dtype == torch.uint8 else rows for rows in inputs)
        output = self.module(nest(self._codec.input_space, leaves))
        rows, width = inputs[0].shape[0], self._codec.actions.outputs
        parts = output if isinstance(output, tuple | list) else [output]
        shapes = [tuple(getattr(part, "shape", ())) for part in parts]
        if shapes not in ([(rows, width), (rows,)], [(rows, width), (rows, 1)]):
            raise InputError(
                f"gym.model should return (logits or means, values) with the shapes "
                f"({rows}, {width}) and ({rows},) for {rows} observations, not {shapes}"
            )
        return output[0], output[1].reshape(rows)


class _CNN(nn.Module):
    def __init__(self, layout: ImageLayout) -> None:
        super().__init__()
        self._layout = layout
        channels, sides = layout.channels, list(layout.sides)
        self.layers = nn.Sequential()
        large = min(sides) >= _LARGE_CNN_MIN_SIDE
        for width, kernel, stride, padding in _LARGE_CNN if large else _SMALL_CNN:
            self.layers += nn.Sequential(
                _orthogonal(nn.Conv2d(channels, width, kernel, stride, padding)), nn.ReLU()
            )
            channels, sides = width, [(n + 2 * padding - kernel) // stride + 1 for n in sides]
        last = _orthogonal(nn.Linear(channels * math.prod(sides), _IMAGE_FEATURES))
        self.layers += nn.Sequential(nn.Flatten(), last, nn.ReLU())

    def forward(self, rows: Tensor) -> Tensor:
        layout = self._layout
        images = rows.reshape(-1, *layout.shape) * layout.scale
        images = images.permute(0, 1, 4, 2, 3) if layout.channels_last else images
        features: Tensor = self.layers(images.flatten(1, 2))
        return features


def _mlp(sizes: list[int], outputs: int, activation: str, last_gain: float) -> nn.Sequential:
    layers: list[nn.Module] = []
    for before, after in itertools.pairwise(sizes):
        layers += [_orthogonal(nn.Linear(before, after)), _ACTIVATIONS[activation]()]
    return nn.Sequential(*layers, _orthogonal(nn.Linear(sizes[-1], outputs), last_gain))


def _run(layers: nn.Sequential, x: Tensor) -> Tensor:
    for layer in layers:
        x = layer.forward(x)  # at these sizes, `__call__` and its hooks cost as much as the layer
    return x


def _orthogonal(layer: Any, gain: float = math.sqrt(2)) -> Any:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def _flatten(leaf: Leaf, rows: Tensor) -> Tensor:
    rows = rows.reshape(-1, math.prod(leaf.shape))
    if leaf.kind == "vector":
        return rows
    one_hot = torch.zeros(rows.shape[0], leaf.width, device=rows.device)
    return one_hot.scatter_(1, rows + rows.new_tensor(leaf.one_hot_offsets.tolist()), 1.0)
