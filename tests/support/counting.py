"""Counting the bytes that the real learner holds, on fake tensors, as it would run on a GPU."""

import functools
import weakref
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
import transformers as tf
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import families
import tiny
from headrace.config.learner import LearnerConfig
from headrace.llm.learner import accumulation, cpu_head, policy
from headrace.llm.learner.learner import LLMLearner
from headrace.llm.model import attention, logprobs, tree_attention
from headrace.llm.model.capabilities import Capabilities, cannot_pack
from headrace.llm.model.loading import ModelSource
from headrace.llm.types import Completion


def qwen3(hidden, inner, layers, heads, tied, vocabulary=151_936, keys=8, width=128):
    return tf.Qwen3Config(
        vocab_size=vocabulary,
        hidden_size=hidden,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=keys,
        head_dim=width,
        max_position_embeddings=40_960,
        tie_word_embeddings=tied,
    )


QWEN3 = {
    "0.6B": functools.partial(qwen3, 1024, 3072, 28, 16, True),
    "4B": functools.partial(qwen3, 2560, 9728, 36, 32, True),
    "8B": functools.partial(qwen3, 4096, 12_288, 36, 32, False),
}


class LiveBytes(TorchDispatchMode):
    """The peak of the storages that operations have made and that are still alive."""

    def __init__(self):
        super().__init__()
        self.now = self.peak = 0
        self._seen = set()

    def add(self, tensor):
        storage = tensor.untyped_storage()
        if id(storage) not in self._seen:
            self._seen.add(id(storage))
            self.now += storage.nbytes()
            self.peak = max(self.peak, self.now)
            weakref.finalize(storage, self._free, id(storage), storage.nbytes())

    def _free(self, key, size):
        self._seen.remove(key)
        self.now -= size

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor):
                self.add(leaf)
        return result


@contextmanager
def without_cpu_kernels():
    """Make a CPU run the code that a GPU would."""
    with (
        mock.patch.object(cpu_head, "suits", return_value=False),
        mock.patch.object(accumulation, "use_in_embeddings"),
        mock.patch.object(attention, "onednn_is_faster", return_value=False),
    ):
        yield


def shapes(config):
    with torch.device("meta"):
        return families.auto_class(config).from_config(config)


def peak_bytes(config, llm, prompt, groups=1):
    """Of one pass over full-length groups, with the gradients and moments of an earlier one."""
    fake, model = FakeTensorMode(allow_non_fake_inputs=True), shapes(config)

    def load(source, dtype, device):
        with fake:
            for module in model.modules():
                for name, buffer in module.named_buffers(recurse=False):
                    setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))
            made = {
                id(p): torch.nn.Parameter(torch.empty(p.shape, dtype=dtype))
                for p in model.parameters()
            }
            for module in model.modules():
                for name, parameter in list(module.named_parameters(recurse=False)):
                    setattr(module, name, made[id(parameter)])
        return model.eval()

    def assume_fast_paths(model):
        if not (reason := cannot_pack(model)):
            attention.replace_attention(model)
        return Capabilities(True, reason)

    def as_on_a_gpu(function):
        return lambda *arguments, on_cpu: function(*arguments, on_cpu=False)

    batch = []
    for group in range(groups):
        lengths = [llm.max_new_tokens] * llm.group_size
        completions = [
            Completion([n] * length, [0.0] * length, [0] * length)
            for n, length in enumerate(lengths)
        ]
        batch.append(tiny.as_group([group] * prompt, completions, [1.0] * llm.group_size))
    with without_cpu_kernels(), ExitStack() as stack:
        for owner, name, stand_in in [
            (ModelSource, "model", load),
            (policy, "enable_fast_paths", assume_fast_paths),
            (policy, "rows_at_once", as_on_a_gpu(policy.rows_at_once)),
            (tree_attention, "_on_cpu", lambda device: False),
            (logprobs, "slices", lambda logits: [slice(0, None)]),
            (LLMLearner, "_gathered", lambda self, sums: {}),  # fake tensors have no values
        ]:
            stack.enter_context(mock.patch.object(owner, name, stand_in))
        learner = LLMLearner(llm, LearnerConfig())
        learner.prepare(batch)
        stack.enter_context(fake)
        live, moments = stack.enter_context(LiveBytes()), []
        for parameter in learner.model.parameters():
            live.add(
                fake.from_tensor(parameter) if type(parameter) is torch.nn.Parameter else parameter
            )
            if parameter.requires_grad:
                parameter.grad = torch.zeros_like(parameter)
                moments += [torch.zeros_like(parameter) for _ in range(2)]
        learner.accumulate_gradient()
    return live.peak
