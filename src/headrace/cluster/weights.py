"""Carrying a version's tensors from the learner to the rollout workers."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from headrace.supervise import pulse

_BUCKET_BYTES = 64 << 20

NamedTensors = Iterable[tuple[str, torch.Tensor]]


@dataclass(frozen=True)
class Weights:
    version: int
    tensors: NamedTensors | None
    """None if nothing has changed since the previous version."""
    dtype: torch.dtype
    fingerprint: dict[str, int]
    """A number a tensor, which the receiver must reproduce from the weights it computes with."""


def publish(weights: Weights) -> Weights:
    """Move the tensors into Ray's object store, so that only references travel with a call."""
    return (
        weights if weights.tensors is None else replace(weights, tensors=_Stored(weights.tensors))
    )


class _Stored:
    def __init__(self, tensors: NamedTensors) -> None:
        import ray

        self._buckets: list[Any] = []
        bucket, size = [], 0
        for name, tensor in tensors:
            # As NumPy bytes, which Ray maps without a copy, and which can hold bfloat16.
            data = tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
            bucket.append((name, tensor.dtype, tensor.shape, data))
            size += data.nbytes
            pulse.beat()
            if size >= _BUCKET_BYTES:
                self._buckets.append(ray.put(bucket))
                bucket, size = [], 0
        if bucket:
            self._buckets.append(ray.put(bucket))

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        for reference in self._buckets:
            # ray.get would warn, wrongly, that it blocks the actor's event loop.
            for name, dtype, shape, data in reference.future().result():
                pulse.beat()
                yield name, _borrow(data).view(dtype).view(shape)


def _borrow(data: Any) -> torch.Tensor:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # only read
        return torch.from_numpy(data)
