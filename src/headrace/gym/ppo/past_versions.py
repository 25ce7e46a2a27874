"""The pool of a policy's past versions, against which it plays in a PettingZoo game."""

from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from headrace.core.protocols import WriteFiles

OPPONENT = "opponent/"
"""Begins the names of a past version's tensors, among those that rollout workers get."""
_FILE = "optimizer-opponents.safetensors"  # only a resume reads files that begin with "optimizer"


class PastVersions:
    """At most `size` versions, which are spread evenly over the run and include its first."""

    def __init__(self, size: int, seed: int) -> None:
        self._size, self._seed = size, seed
        self._versions: dict[int, dict[str, Tensor]] = {}

    def add(self, version: int, tensors: dict[str, Tensor]) -> None:
        stride = 1
        while version // stride >= self._size:
            stride *= 2
        kept = {old: each for old, each in self._versions.items() if old % stride == 0}
        if version % stride == 0 or not kept:
            kept[version] = {name: tensor.cpu().clone() for name, tensor in tensors.items()}
        self._versions = kept

    def opponent(self, version: int) -> dict[str, Tensor]:
        """Draw the one that workers play while they have this version, so only it is sent."""
        drawn = np.random.default_rng([self._seed, version]).choice(sorted(self._versions))
        return {OPPONENT + name: tensor for name, tensor in self._versions[int(drawn)].items()}

    def files(self) -> WriteFiles:
        versions = self._versions.items()
        state = {f"{old}/{name}": each[name] for old, each in versions for name in each}
        return lambda folder: save_file(state, folder / _FILE)

    def load(self, folder: Path) -> None:
        if (folder / _FILE).exists():  # the run may have had gym.past_versions = 0 until now
            for key, tensor in load_file(folder / _FILE).items():
                version, _, name = key.partition("/")
                self._versions.setdefault(int(version), {})[name] = torch.clone(tensor)
