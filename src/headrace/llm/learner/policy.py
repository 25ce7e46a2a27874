"""The learner's forward pass, from micro-batches to logprobs, and its budget of tokens."""

import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from headrace.config.llm import LLMConfig
from headrace.errors import InputError
from headrace.llm.learner import accumulation, cpu_head, fused_head, onednn
from headrace.llm.learner.batches import MicroBatch, PrefixRun
from headrace.llm.learner.sharding import ModelCall, shard
from headrace.llm.model import lora, varlen_attention
from headrace.llm.model.capabilities import enable_fast_paths
from headrace.llm.model.loading import ModelSource, compute_dtype
from headrace.llm.model.logprobs import HeadScaling, Score, chosen_logprobs, rows_at_once, scores
from headrace.llm.model.parts import experts, text_layers, towers
from headrace.llm.model.tree_attention import SharedPrefix, TreeAttention
from headrace.llm.types import Sampling
from headrace.log import logger
from headrace.runtime.devices import is_out_of_memory
from headrace.runtime.distributed import ProcessGroup

T = TypeVar("T")

# A single sequence cannot be split. Halving then shrinks only its chunks of logits, down to this.
_MIN_USEFUL_BUDGET = 256


class PolicyOutputs(NamedTuple):
    """The result of one micro-batch. Every tensor has the shape `[sampled tokens]`."""

    logprobs: Tensor
    entropy: Tensor
    uncut_logprobs: Tensor
    """Without top-k and top-p if the model was made with `uncut`, and otherwise `logprobs`."""


class PolicyModel:
    """A language model as the learner runs it: sharded, with an adapter, in mixed precision."""

    def __init__(
        self,
        llm: LLMConfig,
        device: torch.device,
        ranks: ProcessGroup,
        saved: Path | None = None,
        *,
        seed: int = 0,
        frozen: bool = False,
        uncut: bool = False,
    ) -> None:
        """Load the checkpoint in `saved`, or `llm.model` if there is none."""
        self.dtype, self.device = compute_dtype(llm.dtype, device), device
        self._sampling = Sampling(llm.temperature, llm.top_p, llm.top_k)
        self.uncut = uncut and self._sampling != Sampling(llm.temperature)
        source = ModelSource(llm.model, llm.revision)
        adapter = saved / "adapter" if saved and (saved / "adapter").is_dir() else None
        if saved and not adapter:
            if llm.lora_rank:
                raise InputError(
                    "checkpoint.init_from has no adapter, and is at a URL; to train one on top "
                    "of it, export the checkpoint and set llm.model to that folder instead"
                )
            source = ModelSource(str(saved / "model"))

        # Trained weights are float32, because bfloat16 would round a small update away.
        is_sharded = ranks.world_size > 1
        master = self.dtype if frozen or (llm.lora_rank and not is_sharded) else torch.float32
        model = (
            source.model(None, torch.device("cpu")) if is_sharded else source.model(master, device)
        )
        if adapter and not llm.lora_rank:
            model = lora.merged(model.float(), adapter)
        self.model = model.requires_grad_(not frozen)
        for prefix in towers(model):
            model.get_submodule(prefix[:-1]).requires_grad_(False)
        self.capabilities = enable_fast_paths(model)
        self.notes: list[str] = []
        self._varlen = False
        self._fused_head: Score | None = None
        self._scaling = HeadScaling.of(model) if self.capabilities.separate_head else HeadScaling()
        self._choose_kernels(trains=not frozen)
        if uses_onednn := onednn.is_faster(device, self.dtype):
            onednn.use_in(model)
        if llm.lora_rank:
            for parameter in lora.add_adapter(model, llm, seed).parameters():
                if parameter.requires_grad:
                    parameter.data = parameter.data.float()
            if adapter:
                lora.load_adapter(model, adapter)
        is_cpu_float32 = device.type == "cpu" and self.dtype == torch.float32
        self.accumulates_in_place = is_cpu_float32 and not (is_sharded or uses_onednn)
        if self.accumulates_in_place:
            accumulation.use_in(model)
        if device.type == "cpu" and not is_sharded:
            accumulation.use_in_embeddings(model)
        if master != self.dtype and not is_sharded:
            for module in experts(model).values():
                _compute_in(module, self.dtype)
        self.recomputes = False
        if llm.gradient_checkpointing and not frozen:
            self.recompute_layers()
        self._run: ModelCall = lambda work: work()
        if is_sharded:
            self._run = shard(model, ranks, device, master, self.dtype)
        self.current_batch: MicroBatch | None = None
        """The micro-batch that is being computed. None while a prefix is."""

    def _choose_kernels(self, *, trains: bool) -> None:
        """Try the device's faster kernels, and note whatever slow path the model is left with."""
        if reason := self.capabilities.no_packing:
            self.notes.append(f"this model trains a sequence at a time, as {reason}")
        else:
            self._varlen, notes = varlen_attention.is_usable(self.device, self.dtype)
            self.notes += notes
        if not self.capabilities.separate_head:
            return
        vocabulary = len(self.model.get_output_embeddings().weight)
        if trains and fused_head.suits(self.device, vocabulary, self._sampling):
            like = torch.empty(0, vocabulary, dtype=self.dtype, device=self.device)
            arguments = self._scaling, self._sampling.temperature, like
            self._fused_head, notes = fused_head.compile_if_possible(*arguments)
            self.notes += notes
        elif cpu_head.suits(self.device, self._scaling, self._sampling):
            self._fused_head = cpu_head.scorer(self._scaling, self._sampling.temperature)

    def recompute_layers(self) -> None:
        """Turn gradient checkpointing on. transformers' own switch would also turn dropout on."""
        for layer in text_layers(self.model):
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
        self.recomputes = True

    def packing(self, budget: int) -> int | None:
        """The tokens to pack into a micro-batch, or None for one sequence at a time."""
        return None if self.capabilities.no_packing else budget

    def forward(
        self, runs: Sequence[PrefixRun], budget: int
    ) -> Iterator[tuple[MicroBatch, PolicyOutputs]]:
        """Yield each micro-batch's outputs. Run its backward pass before asking for the next."""
        for run in runs:
            self.current_batch = None
            prefix = SharedPrefix(run.prefix or [0], self.device, varlen=self._varlen)
            try:
                hidden = run.prefix and self._run(functools.partial(self._hidden, prefix))
                for batch in run.batches:
                    self.current_batch, shared = batch, prefix if batch.follows_prefix else None
                    result = self._run(functools.partial(self._logprobs, batch, shared, budget))
                    uncut = result[2] if self.uncut else result[0]
                    yield batch, PolicyOutputs(result[0], result[1].detach(), uncut)
                if isinstance(hidden, Tensor) and hidden.requires_grad:
                    self.current_batch = None
                    prefix.backward(hidden)
            finally:
                prefix.release()

    def _hidden(self, attention: TreeAttention) -> Tensor:
        with self._autocast():
            return attention.run(self.model)

    def _logprobs(
        self, batch: MicroBatch, prefix: SharedPrefix | None, budget: int
    ) -> Sequence[Tensor]:
        """For a model that does not support packing, the micro-batch is a single sequence."""
        model, device = self.model, self.device
        tokens = torch.from_numpy(batch.tree.tokens).to(device)[None]
        with self._autocast():
            if not self.capabilities.no_packing:
                states = TreeAttention(batch.tree, device, prefix, varlen=self._varlen).run(model)
            elif self.capabilities.separate_head:
                states = model.base_model(input_ids=tokens, use_cache=False)[0][0]
            else:
                states = model(input_ids=tokens, use_cache=False).logits[0]
            vocabulary = model.config.get_text_config().vocab_size
            size = rows_at_once(vocabulary, budget, on_cpu=device.type == "cpu")
            return chosen_logprobs(self._score(), states, batch.nodes, batch.tokens, size)

    def _score(self) -> Score:
        output_layer = self._output_layer() if self.capabilities.separate_head else nn.Identity()

        def score(states: Tensor, rows: Tensor, tokens: Tensor) -> Sequence[Tensor]:
            if self._fused_head:
                return self._fused_head(output_layer(states), rows, tokens)
            logits = self._scaling.logits(output_layer(states))
            return scores(logits, rows, tokens, self._sampling, uncut=self.uncut)

        return score

    def _output_layer(self) -> Callable[[Tensor], Tensor]:
        """Return the output layer with its weight cast once. Autocast would, twice per chunk."""
        linear = self.model.get_output_embeddings()
        cast = {name: weight.to(self.dtype) for name, weight in linear.named_parameters()}
        return functools.partial(torch.func.functional_call, linear, cast)

    def _autocast(self) -> AbstractContextManager[Any]:
        # Autocast's cache would hold a copy of every weight, even of layers that are checkpointed.
        is_on = self.dtype == torch.bfloat16
        return torch.autocast(self.device.type, torch.bfloat16, is_on, cache_enabled=False)


class TokenBudget:
    """The number of tokens in a micro-batch, which is lowered when one runs out of memory.

    It stays lowered for the rest of the process. Its value never changes the gradient.
    """

    def __init__(self, llm: LLMConfig, policy: PolicyModel, ranks: ProcessGroup) -> None:
        self.tokens = llm.micro_batch_tokens
        self._policy, self._ranks = policy, ranks
        self._may_recompute = llm.gradient_checkpointing is None
        self._changes: list[str] = []

    def retrying(self, work: Callable[[], T]) -> T:
        """Call `work` until it fits. It must start from a zero gradient, and reread `tokens`."""
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                # Other ranks would be left waiting in a collective call.
                if not is_out_of_memory(error) or self._ranks.world_size > 1:
                    raise
                if not self._reduce_memory():
                    error.add_note(self._advice())
                    raise
                # The traceback is left out, or `headrace why` would report it as a cause of death.
                logger.info("repeating the pass, as memory ran short (%s)", type(error).__name__)
            # Only here is the traceback gone, and with it the activations that it refers to.
            self._policy.model.zero_grad()
            gc.collect()
            torch.cuda.empty_cache()

    def pop_incidents(self) -> dict[str, str]:
        """Describe the changes that were made since the last call."""
        changes, self._changes = self._changes, []
        if not changes:
            return {}
        return {
            "out_of_memory": "a micro-batch ran out of memory, so the step was repeated with "
            f"{', and then with '.join(changes)}. The gradient is the same; "
            "to start that way, put it in the settings"
        }

    def _reduce_memory(self) -> bool:
        """Make one change that saves memory. Returns False if none is left."""
        policy, batch = self._policy, self._policy.current_batch
        can_split = batch is not None and not batch.tree.is_one_sequence
        if not can_split and self._may_recompute and not policy.recomputes:
            policy.recompute_layers()
            self._changes.append("llm.gradient_checkpointing=true")
        elif self.tokens > (1 if can_split else _MIN_USEFUL_BUDGET):
            self.tokens //= 2
            self._changes.append(f"llm.micro_batch_tokens={self.tokens}")
        else:
            return False
        return True

    def _advice(self) -> str:
        recompute = "" if self._policy.recomputes else "set llm.gradient_checkpointing=true, "
        return (
            f"memory ran out on one sequence alone, with llm.micro_batch_tokens={self.tokens}: "
            f"{recompute}set llm.offload_optimizer=true or llm.lora_rank=16, "
            "or lower llm.max_new_tokens or llm.max_prompt_tokens"
        )


def _compute_in(module: nn.Module, dtype: torch.dtype) -> None:
    """Make experts compute in `dtype`. Their grouped matrix products ignore autocast."""
    forward = module.forward

    def with_cast_weights(*arguments: Any, **options: Any) -> Any:
        cast = {name: weight.to(dtype) for name, weight in module.named_parameters(recurse=False)}
        vars(module).update(cast)  # an attribute hides the parameter of its name
        try:
            return forward(*arguments, **options)
        finally:
            for name in cast:
                del vars(module)[name]

    module.forward = with_cast_weights
