"""The matrix products that a CPU offers, and whether bfloat16 is its faster precision."""

import functools
import platform
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.diagnose.probes import read

_BFLOAT16_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}
# A narrower model spends most of its time outside its matrix products.
_NARROWEST_FOR_BFLOAT16 = 512
# The products must also pay for casting the float32 weights at every use.
_WORTHWHILE_GAIN = 1.4
_TIMINGS = 7


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` through oneDNN, where torch would call MKL."""
    product: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return product


@functools.cache
def onednn_is_faster() -> bool:
    """Whether MKL, which torch prefers, takes about twice as long as oneDNN on this CPU.

    It does on AMD's with AVX-512, and is the faster on those without. The kind of CPU decides, and
    not a timing, so that a run rounds alike every time.
    """
    backends = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    is_amd = "AuthenticAMD" in (read(Path("/proc/cpuinfo")) or platform.processor())
    return bool(backends and is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512")


@functools.cache
def has_bfloat16() -> bool:
    """Whether this CPU has instructions for bfloat16. Without them, it is many times slower."""
    return bool(_BFLOAT16_FLAGS & set((read(Path("/proc/cpuinfo")) or "").split()))


def bfloat16_is_faster(width: int) -> bool:
    """Whether a model of this hidden size should compute in bfloat16 on this CPU."""
    is_possible = width >= _NARROWEST_FOR_BFLOAT16 and torch.backends.mkldnn.is_available()
    return bool(is_possible and has_bfloat16() and _bfloat16_gain() >= _WORTHWHILE_GAIN)


@functools.cache
def _bfloat16_gain() -> float:
    """Time one product of a typical size, against the faster of the two float32 libraries."""
    x, weight = torch.ones(256, 1024), torch.ones(1024, 1024)
    half = x.bfloat16(), weight.bfloat16()
    float32 = min(_seconds(lambda: F.linear(x, weight)), _seconds(lambda: onednn_linear(x, weight)))
    return float32 / _seconds(lambda: F.linear(*half))


def _seconds(work: Callable[[], object]) -> float:
    """Return the least CPU time on one thread, as workers that are starting occupy other cores."""
    times, threads = [], torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        for _ in range(_TIMINGS):
            began = time.thread_time()
            work()
            times.append(time.thread_time() - began)
    finally:
        torch.set_num_threads(threads)
    return min(times)
