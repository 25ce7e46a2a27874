"""The learner's kernels for GPUs, on a CPU: their gradients, and what happens when they fail."""

import functools
import inspect

import pytest
import torch

import fake_varlen
import tiny
from gradients import assert_packed_gradient_is_naive
from headrace.llm.learner import fused_head
from headrace.llm.model import varlen_attention


@pytest.mark.parametrize("architecture", ["llama", "gemma3-sliding"])
def test_variable_length_attention_gives_the_naive_gradient(
    model_folder, data, monkeypatch, architecture
):
    widths = set()

    @functools.wraps(fake_varlen.varlen_attn)
    def recorded(query, *arguments, **options):
        widths.add(query.shape[-1])
        return fake_varlen.varlen_attn(query, *arguments, **options)

    with fake_varlen.installed(recorded):
        assert_packed_gradient_is_naive(
            model_folder(architecture), data, monkeypatch, can_pack=True
        )
    assert widths == {64, 8}  # the probe's, and the model's


def test_the_imitation_has_the_signature_of_torchs_kernel():
    pytest.importorskip("torch", minversion="2.12")
    real, fake = (
        inspect.signature(kernel).parameters
        for kernel in (varlen_attention._kernel(), fake_varlen.varlen_attn)
    )
    assert [(p.name, p.kind) for p in real.values() if p.name in fake] == [
        (p.name, p.kind) for p in fake.values()
    ]


def not_causal(*arguments, window_size, **options):
    return fake_varlen.varlen_attn(*arguments, window_size=(-1, -1), enable_gqa=True, **options)


def too_old(*_, is_causal=False):
    raise AssertionError("it takes no scale")


@pytest.mark.parametrize(("kernel", "reason"), [(not_causal, "other results"), (too_old, "2.11")])
def test_a_kernel_that_fails_its_probe_is_not_used(model_folder, data, kernel, reason):
    with fake_varlen.installed(kernel):
        (note,) = tiny.make_learner(model_folder(), data).notes
    assert reason in note


@pytest.fixture
def compiling_with(monkeypatch):
    monkeypatch.setattr(fused_head, "suits", lambda *_: True)
    return lambda compiler: monkeypatch.setattr(torch, "compile", compiler)


@pytest.mark.parametrize("architecture", ["granite", "gemma3-sliding"])
def test_the_formula_of_the_fused_head_gives_the_naive_gradient(
    model_folder, data, monkeypatch, compiling_with, architecture
):
    rows = set()
    compiling_with(lambda f: lambda product, *rest: rows.add(len(product)) or f(product, *rest))
    assert_packed_gradient_is_naive(model_folder(architecture), data, monkeypatch, can_pack=True)
    assert len(rows) > 3


def no_compiler(*_):
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize(
    ("compiler", "reason"),
    [
        (lambda f: no_compiler, "needs Triton and a C compiler"),
        (lambda f: lambda product, *rest: f(2 * product, *rest), "other logprobs"),
    ],
)
def test_a_head_that_fails_its_probe_is_not_used(
    model_folder, data, compiling_with, compiler, reason
):
    compiling_with(compiler)
    (note,) = tiny.make_learner(model_folder(), data).notes
    assert reason in note
