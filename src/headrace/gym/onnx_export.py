"""`headrace export --onnx`: a policy with its normalisation, mask and state, in one ONNX file."""

import importlib.util
import logging
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from headrace.diagnose.failure import Cause
from headrace.errors import InputError
from headrace.gym.envs.spaces import Array, Keys
from headrace.gym.models.deployed import PolicyModule
from headrace.gym.saved import SavedPolicy
from headrace.posix import replacing

_OPSET = 18
_EXAMPLE_ROWS = 3  # the exporter would take a size of 1 for a constant


class _Flat(nn.Module):
    """The policy with plain lists of inputs and outputs, as ONNX has them."""

    def __init__(self, policy: PolicyModule) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        policy, rest = self.policy, list(inputs)
        state = rest.pop() if policy.state_size else None
        mask = rest.pop() if policy.codec.mask_source else None
        actions, state = policy.from_leaves(rest, mask, state)
        return actions if state is None else [*actions, state]


def export_onnx(saved: SavedPolicy, destination: Path) -> tuple[Path, dict[str, str]]:
    """Write `destination`, or `policy.onnx` in it. Return the file, and its inputs and outputs."""
    if not all(map(importlib.util.find_spec, ["onnx", "onnxscript"])):
        raise InputError("--onnx needs onnx and onnxscript; run pip install 'headrace[onnx]'")
    path = destination if destination.suffix == ".onnx" else destination / "policy.onnx"
    if path.exists():
        raise InputError(f"{path} already exists; delete it, or choose another DEST")
    policy = PolicyModule(saved.agent(torch.device("cpu")))
    inputs, module = _examples(policy), _Flat(policy).eval()
    names = [_name("action", leaf.path) for leaf in policy.codec.actions.leaves]
    names += ["next_state"] if policy.state_size else []
    outputs = dict(zip(names, module([*inputs.values()]), strict=True))
    model = _converted(module, inputs, names)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            draft.write_bytes(model)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    return path, {"inputs": _described(inputs), "outputs": _described(outputs)}


def _examples(policy: PolicyModule) -> dict[str, Tensor]:
    codec, examples = policy.codec, {}
    root = len(codec.leaves[0].path) if len(codec.leaves) == 1 else 0
    for leaf in codec.leaves:
        rows: Array = np.full(
            (_EXAMPLE_ROWS, *leaf.shape), getattr(leaf.space, "start", 0), leaf.dtype
        )
        examples[_name("obs", leaf.path[root:])] = torch.from_numpy(rows)
    if codec.mask_source:
        examples["mask"] = torch.ones(_EXAMPLE_ROWS, codec.actions.options, dtype=torch.bool)
    if policy.state_size:
        examples["state"] = torch.zeros(_EXAMPLE_ROWS, policy.state_size)
    return examples


def _converted(module: nn.Module, inputs: dict[str, Tensor], outputs: list[str]) -> bytes:
    batch, exporter = torch.export.Dim("batch"), logging.getLogger("torch.onnx")
    level = exporter.level
    exporter.setLevel(logging.ERROR)  # it warns of every optional package that is absent
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            program = torch.onnx.export(
                module,
                ([*inputs.values()],),
                input_names=list(inputs),
                output_names=outputs,
                dynamic_shapes=([{0: batch}] * len(inputs),),
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise InputError(
            f"torch cannot convert this network to ONNX: {Cause.of(error.__cause__ or error).brief}"
            "\nIn gym.model, avoid NumPy, and control flow that depends on a tensor's values."
        ) from error
    finally:
        exporter.setLevel(level)
    assert program is not None
    model = program.model_proto
    if not all(each.type.tensor_type.shape.dim[0].dim_param for each in model.graph.input):
        raise InputError(
            "torch could convert gym.model only for one size of batch; in its forward, write "
            "x.shape[0] or -1 in place of len(x), and do not loop over the batch"
        )
    return bytes(model.SerializeToString())


def _name(prefix: str, path: Keys) -> str:
    return ".".join([prefix, *map(str, path)])


def _described(tensors: dict[str, Tensor]) -> str:
    def signature(tensor: Tensor) -> str:
        shape = ", ".join(["batch", *map(str, tensor.shape[1:])])
        return f"{str(tensor.dtype).removeprefix('torch.')}[{shape}]"

    return ", ".join(f"{name} {signature(tensor)}" for name, tensor in tensors.items())
