"""The one place that picks a role's device."""

import os

import psutil
import torch

from headrace.errors import InputError


def pick_device(gpus: float, section: str) -> torch.device:
    """A GPU that was asked for is never replaced by the CPU."""
    if not gpus:
        return torch.device("cpu")
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if torch.backends.mps.is_available():
        return torch.device("mps")
    if not torch.backends.cuda.is_built():
        reason = f"torch {torch.__version__} is a build without CUDA"
    elif (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        reason = f"torch finds none with CUDA_VISIBLE_DEVICES={visible!r}"
    else:
        reason = "torch finds none"
    raise InputError(
        f"{section}.gpus_per_worker asks for a GPU, but {reason}; set it to 0 to use the CPU"
    )


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.mem_get_info(device)[0])
    return int(psutil.virtual_memory().available)
