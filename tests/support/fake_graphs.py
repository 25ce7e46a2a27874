"""CUDA graphs on a CPU, with the limits that torch's notes on CUDA semantics give them.

Capturing changes no tensor, and fails if the host reads a value. A replay repeats the recorded
operations on the same tensors, so whatever Python decided during the capture stays as it was.
"""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from headrace.llm.engines.native import graphs, onednn

_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Graph(TorchDispatchMode):
    replays = 0

    def __init__(self):
        super().__init__()
        self.operations, self.overwritten = [], []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        is_plain_index = function is torch.ops.aten.index.Tensor and all(
            index is None or index.dtype != torch.bool for index in arguments[1]
        )
        waits = _WAITING & set(function.tags) or function is torch.ops.aten.is_nonzero.default
        if waits and not is_plain_index:
            raise RuntimeError("called a synchronizing CUDA operation")
        if function is torch.ops.aten.lift_fresh.default:
            raise RuntimeError("Cannot copy between CPU and CUDA tensors during CUDA graph capture")
        if function._schema.is_mutable:
            self.overwritten.append((arguments[0], arguments[0].clone()))
        result = function(*arguments, **options or {})
        self.operations.append((function, arguments, options or {}, result))
        return result

    def replay(self):
        Graph.replays += 1
        for function, arguments, options, result in self.operations:
            again = function(*arguments, **options)
            for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@contextlib.contextmanager
def _capturing(graph, pool, capture_error_mode):
    try:
        with graph:
            yield
    finally:
        for tensor, before in reversed(graph.overwritten):
            tensor.copy_(before)


@contextlib.contextmanager
def installed():
    """Make engines on a CPU take the path that they take on a GPU."""
    cuda = {
        "CUDAGraph": Graph,
        "graph": _capturing,
        "graph_pool_handle": lambda: None,
        "get_sync_debug_mode": lambda: 0,
        "set_sync_debug_mode": lambda mode: None,
    }
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.object(graphs, "_has_graphs", return_value=True),
        mock.patch.object(onednn, "supports", return_value=False),
    ):
        yield
