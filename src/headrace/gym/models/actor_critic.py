"""The model that both the rollout workers and the learner hold."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from headrace.gym.envs.codec import Observations, SpaceCodec
from headrace.gym.envs.spaces import Array
from headrace.gym.models.distributions import ActionHead, Distribution
from headrace.gym.models.networks import BuiltInNetwork, CustomNetwork
from headrace.gym.models.normalise import RunningMeanStd
from headrace.gym.models.recurrent import RecurrentNetwork, Sequences
from headrace.sandbox.user_code import as_input_error, load_callable

# In a smaller network, a second thread costs more in synchronisation than it saves.
_MIN_PARAMETERS_FOR_THREADS = 200_000


@dataclass(frozen=True)
class ModelSpec:
    """What is needed to build an `ActorCritic`: the environment's spaces and the `gym` settings."""

    codec: SpaceCodec
    hidden: list[int]
    activation: str
    normalize_observations: bool
    model: str | Callable[..., Any] | None
    recurrent: str | None = None


class ActorCritic(nn.Module):
    """A policy and value network, with its observation normalisers and its action distribution.

    The names of its submodules are the keys in `policy.safetensors`, so they must not change.
    """

    def __init__(self, spec: ModelSpec, device: torch.device, seed: int = 0) -> None:
        super().__init__()
        self.codec = codec = spec.codec
        self.device, self.activation = device, spec.activation
        with torch.random.fork_rng(devices=[]):  # leaves the caller's random state unchanged
            torch.default_generator.manual_seed(seed)
            self.network = _network(spec)
        self.head = ActionHead(codec.actions)
        network = self.network
        self.state_size = network.state_size if isinstance(network, RecurrentNetwork) else 0
        self.normalisers = nn.ModuleDict(
            {
                str(index): RunningMeanStd(leaf.shape)
                for index, leaf in enumerate(codec.leaves)
                if spec.normalize_observations and leaf.kind == "vector"
            }
        )
        # Dropout stays off, because it would make the learner's logprobs differ from the sampler's.
        self.to(device).eval()
        for module in self.modules():
            if isinstance(module, nn.RNNBase):  # cuDNN differentiates these only in training mode
                module.train().dropout = 0.0
        self.flat = nn.utils.parameters_to_vector(self.parameters()).detach()
        """All parameters are views of this vector, so an update or a transfer is one operation."""
        nn.utils.vector_to_parameters(self.flat, self.parameters())

    @property
    def max_threads(self) -> int | None:
        is_small = len(self.flat) < _MIN_PARAMETERS_FOR_THREADS
        return 1 if is_small and all(leaf.kind != "image" for leaf in self.codec.leaves) else None

    def synced_tensors(self) -> dict[str, Tensor]:
        """Return the tensors that the learner sends to the rollout workers."""
        return {"parameters": self.flat, **dict(self.named_buffers())}

    def tensor(self, array: Array) -> Tensor:
        # An array from Ray's object store is read-only, and torch needs one that it can write.
        return torch.from_numpy(array if array.flags.writeable else array.copy()).to(self.device)

    def encode(self, observations: Observations) -> list[Tensor]:
        """Normalise a batch of observations, and convert it to the inputs of `forward`."""
        return self.encode_tensors([self.tensor(rows) for rows in observations])

    def encode_tensors(self, leaves: list[Tensor]) -> list[Tensor]:
        for index, normaliser in self.normalisers.items():
            leaves[int(index)] = normaliser.forward(leaves[int(index)])
        return self.network.encode(leaves)

    def update_normalisers(self, observations: Observations) -> None:
        for index, normaliser in self.normalisers.items():
            assert isinstance(normaliser, RunningMeanStd)
            normaliser.update(self.tensor(observations[int(index)]))

    def forward(
        self, inputs: list[Tensor], masks: Tensor | None, sequences: Sequences | None = None
    ) -> tuple[Distribution, Tensor]:
        """Return the action distribution and the values. A recurrent network needs `sequences`."""
        if isinstance(network := self.network, RecurrentNetwork):
            assert sequences is not None
            outputs, values, _ = network.unroll(network.features(inputs), sequences)
        else:
            outputs, values = network.forward(inputs)
        return self.head.forward(outputs, masks), values

    def distribution(
        self, observations: Observations, masks: Array | None, states: Array | None = None
    ) -> Distribution:
        """Return the action distribution of raw observations, and advance `states` in place."""
        inputs = self.encode(observations)
        if isinstance(self.network, RecurrentNetwork):
            assert states is not None
            outputs, after = self.network.step(inputs, self.tensor(states))
            states[:] = after.detach().cpu().numpy()
        else:
            outputs = self.network.policy_outputs(inputs)
        return self.head.forward(outputs, None if masks is None else self.tensor(masks))


def checksums(tensors: dict[str, Tensor]) -> dict[str, int]:
    """Return the fingerprints of synced tensors, which are copied without any rounding."""
    return {name: zlib.crc32(x.cpu().numpy().tobytes()) for name, x in tensors.items()}


def _network(spec: ModelSpec) -> BuiltInNetwork | CustomNetwork:
    if spec.recurrent:
        return RecurrentNetwork(spec.codec, spec.hidden, spec.activation, spec.recurrent)
    if spec.model is None:
        return BuiltInNetwork(spec.codec, spec.hidden, spec.activation)
    with as_input_error("gym.model failed to build from (observation_space, action_space)"):
        build = load_callable(spec.model, "gym.model")
        codec = spec.codec
        return CustomNetwork(codec, build(codec.input_space, codec.actions.sampled_space()))
