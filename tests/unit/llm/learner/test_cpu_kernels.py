"""The learner's kernels for CPUs, whichever kind of CPU runs the test."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from gradients import assert_packed_gradient_is_naive
from headrace.llm.learner import cpu_head
from headrace.llm.model import attention, block_batch, logprobs, tree_attention
from headrace.llm.model.attention import Options
from headrace.llm.model.packing import pack
from headrace.llm.model.tree_attention import TreeAttention
from headrace.llm.types import Sampling


@pytest.fixture(params=[0, 10_000], ids=["block by block", "in one batch"])
def as_on_amd(request, monkeypatch):
    for module in (attention, tree_attention):
        monkeypatch.setattr(module, "prefers_plain_products", lambda q: True)
    monkeypatch.setattr(block_batch, "LONGEST_SEQUENCE", request.param)
    monkeypatch.setattr(block_batch, "MOST_QUERIES", 19)


@pytest.mark.parametrize("architecture", ["llama", "gemma3-sliding"])
@pytest.mark.usefixtures("as_on_amd")
def test_attention_gives_the_naive_gradient(model_folder, data, monkeypatch, architecture):
    assert_packed_gradient_is_naive(model_folder(architecture), data, monkeypatch, can_pack=True)


@pytest.mark.parametrize("bias", [0, 128, -128])
@pytest.mark.usefixtures("as_on_amd")
def test_attention_in_bfloat16_differs_only_by_rounding(bias):
    torch.manual_seed(0)
    tree = pack([[1] * 30 + [branch] * (20 + branch) for branch in range(2, 6)])
    nodes, ends = torch.arange(len(tree)), torch.from_numpy(tree.ends)
    allowed = (nodes <= nodes[:, None]) & (nodes[:, None] < ends)
    inputs = [torch.randn(1, heads, len(tree), 64).bfloat16() for heads in (6, 2, 2)]
    inputs[0][..., 0], inputs[1][..., 0] = abs(bias), bias  # this adds thousands to every score
    above = torch.randn(1, len(tree), 6, 64).bfloat16()
    rounded, exact = (
        [x.to(t, copy=True).requires_grad_() for x in inputs]
        for t in (torch.bfloat16, torch.float64)
    )
    with torch.autocast("cpu"):
        actual = TreeAttention(tree, torch.device("cpu")).attend(0, *rounded, Options(0.2))
    expected = F.scaled_dot_product_attention(
        *exact, allowed, scale=0.2, enable_gqa=True
    ).transpose(1, 2)
    ours = actual, *torch.autograd.grad(actual, rounded, above)
    theirs = expected, *torch.autograd.grad(expected, exact, above.double())
    for one, other in zip(ours, theirs, strict=True):
        assert (one - other)[..., 1:].norm() < 0.02 * other[..., 1:].norm()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.015)])
def test_the_head_gives_the_general_paths_scores_and_gradient(dtype, tolerance, monkeypatch):
    monkeypatch.setattr(logprobs, "_LOGITS_IN_A_CPUS_CACHE", 100)
    torch.manual_seed(0)
    product = torch.randn(5, 50).to(dtype)
    product[1, 7], product[2, 3] = 12, -torch.inf  # one token is nearly certain, and one impossible
    rows, tokens = torch.tensor([0, 0, 0, 1, 2, 3, 4]), torch.tensor([4, 4, 9, 7, 0, 49, 4])
    above, scaling, results = torch.randn(7), logprobs.HeadScaling(0.5), []
    for score in (
        cpu_head.scorer(scaling, 0.7),
        lambda x, *chosen: logprobs.scores(scaling.logits(x), *chosen, Sampling(0.7)),
    ):
        leaf = product.clone().requires_grad_()
        found = score(leaf.clone(), rows, tokens)
        results.append((found, torch.autograd.grad(found[0], leaf, above)))
    torch.testing.assert_close(results[0][0], results[1][0])
    torch.testing.assert_close(results[0][1], results[1][1], rtol=tolerance, atol=1e-7)


FAULTS = """
import resource
from headrace.posix import keep_freed_memory
for keep in (True, False):
    keep_freed_memory(keep)
    for _ in range(2):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        len(b"x" * (100 << 20))
    print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it needs glibc")
def test_freed_memory_is_reused_until_that_is_turned_off():
    kept, returned = map(int, subprocess.check_output([sys.executable, "-c", FAULTS]).split())
    assert kept < returned / 10
