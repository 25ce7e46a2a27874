"""The device and the random model that the parts of `make gpu-check` share."""

import contextlib
import statistics
import time
from pathlib import Path
from unittest import mock

import torch
import transformers as tf

import counting
import fake_varlen
import tiny
from headrace.llm.learner import fused_head
from headrace.llm.learner.learner import LLMLearner
from headrace.llm.model import varlen_attention
from headrace.llm.types import Completion


class LimitedBytes(counting.LiveBytes):
    """A limit on the CPU's tensors alone, as a GPU has.

    A limit on the process could instead refuse oneDNN the memory for a kernel, after which it
    makes no more of them.
    """

    def __init__(self, limit):
        super().__init__()
        self._limit = limit

    def add(self, tensor):
        super().add(tensor)
        if self.now > self._limit:
            torch.empty(1 << 60, dtype=torch.uint8)  # raises the allocator's own error


class Setting:
    """On a CPU, the model and the batches are smaller, and the code is the same."""

    def __init__(self, device, folder):
        self.device, self.folder = torch.device(device), Path(folder)
        self.on_cpu = device == "cpu"
        self.model = str(self.folder / "model")
        self.rows = str(self.folder / "rows.jsonl")
        self.shape = counting.QWEN3["0.6B"]()
        if self.on_cpu:
            self.shape = counting.qwen3(128, 384, 2, 4, True, vocabulary=2048, keys=2, width=32)

    def make_model(self):
        torch.manual_seed(0)
        with self.device:
            model = tf.AutoModelForCausalLM.from_config(self.shape)
            # Real embeddings share features. With none, a toy task would have nothing to find.
            feature = 0.3 * torch.nn.functional.normalize(
                torch.randn(self.shape.hidden_size), dim=0
            )
        with torch.no_grad():
            model.get_input_embeddings().weight[0::2] += feature
            model.get_input_embeddings().weight[1::2] -= feature
        model.to(torch.bfloat16).save_pretrained(self.model)
        tiny.make_tokenizer().save_pretrained(self.model)
        tiny.write_rows(Path(self.rows), [{"prompt": f"{n}+{n}=?"} for n in range(64)])
        return model.num_parameters()

    def config(self, lr=1e-6, **llm):
        gpus = {"gpus_per_worker": int(not self.on_cpu)}
        return tiny.make_config(
            self.model,
            self.rows,
            steps=1000,  # never reached, so that no checkpoint is written
            llm={"dtype": "bfloat16"} | llm,
            rollout={"max_staleness": 0, "reward_processes": 0} | gpus,
            learner={"lr": lr} | gpus,
        )

    def learner(self, **llm):
        config = self.config(**llm)
        return LLMLearner(config.llm, config.learner)

    @contextlib.contextmanager
    def with_only(self, kernel):
        """Turn on just one of the learner's kernels. A CPU imitates flash attention."""
        with contextlib.ExitStack() as stack:
            is_fused = kernel == "fused head"
            stack.enter_context(mock.patch.object(fused_head, "suits", return_value=is_fused))
            if kernel != "variable-length attention":
                off = mock.patch.object(varlen_attention, "is_usable", return_value=(False, []))
                stack.enter_context(off)
            elif self.on_cpu:
                stack.enter_context(fake_varlen.installed())
            yield

    def engine(self):
        return tiny.make_engine(self.model, stop=(), device=self.device, dtype=torch.bfloat16)

    def tokens(self, *sizes):
        return torch.randint(3, self.shape.vocab_size, sizes).tolist()

    def groups(self, count, size, prompt, new):
        """Of random tokens. Logprobs this low give every token the same, capped weight."""
        advantages = [(-1.0) ** n for n in range(size)]
        return [
            tiny.as_group(
                self.tokens(prompt),
                [Completion(ids, [-99.0] * new, [0] * new) for ids in self.tokens(size, new)],
                advantages,
            )
            for _ in range(count)
        ]

    def seconds(self, work, repeats=2):
        """The median, after a run to warm up."""
        times = []
        for _ in range(repeats + 1):
            began = time.perf_counter()
            work()
            if not self.on_cpu:
                torch.cuda.synchronize()
            times.append(time.perf_counter() - began)
        return statistics.median(times[1:])

    def peak_bytes(self, make_learner, work):
        """Of tensors, while `work` runs on a new learner."""
        if self.on_cpu:
            learner = make_learner()
            with counting.LiveBytes() as live:
                for parameter in learner.model.parameters():
                    live.add(parameter)
                work(learner)
            return live.peak
        learner = make_learner()
        torch.cuda.reset_peak_memory_stats()
        work(learner)
        return torch.cuda.max_memory_allocated()

    @contextlib.contextmanager
    def memory_limit(self, more):
        """The allocator refuses tensors that go `more` bytes beyond what is held now."""
        if self.on_cpu:
            with LimitedBytes(more):
                yield
            return
        torch.cuda.empty_cache()
        total = torch.cuda.mem_get_info()[1]
        share = (torch.cuda.memory_reserved() + more) / total
        torch.cuda.set_per_process_memory_fraction(min(share, 1.0))
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
