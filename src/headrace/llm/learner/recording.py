"""What a kept step holds of a language model's update, besides the weights.

It holds the derivative of the loss by each token's logprob. A replay passes those back through the
model, so it needs neither the reference model nor the user's loss, which may have been a Python
object, may have changed since, or may depend on a state of its own.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.numpy import load_file, save_file
from torch import Tensor

from headrace.checkpoint.recorder import UpdateRecorder
from headrace.config.llm import LLMConfig
from headrace.core.protocols import WriteFiles
from headrace.core.types import Group
from headrace.diagnose.redact import hide_remembered, remembered
from headrace.errors import InputError
from headrace.llm.learner import saving
from headrace.llm.learner.batches import MicroBatch, TrainSample
from headrace.llm.learner.policy import PolicyModel, PolicyOutputs
from headrace.llm.model.loading import ModelSource
from headrace.runtime.distributed import ProcessGroup
from headrace.telemetry.jsonl import without_secrets

_SAMPLES, _TOKENS = "samples.json", "tokens.safetensors"
_SETTINGS = {
    *("model", "revision", "engine", "temperature", "top_p", "top_k"),
    *("lora_rank", "lora_alpha", "lora_targets"),
    *("algorithm", "advantage", "loss", "kl_coef", "old_logprobs"),
}
_BYTES_A_TOKEN = 8

Floats = np.ndarray[Any, np.dtype[np.float32]]


class TokenValues(NamedTuple):
    """What an update computed for the sampled tokens of one turn."""

    sampler_logprobs: Floats
    logprobs: Floats
    derivatives: Floats
    """Of the update's loss, by each logprob."""
    uncut_derivatives: Floats
    """By each logprob without top-k and top-p. They are 0 unless the loss used those too."""


@dataclass(frozen=True)
class RecordedTurn:
    """One trained turn of a recorded update."""

    place: tuple[int, int, int]
    """The indices of its group in the batch, of its episode in the group, and of the turn."""
    context: list[int]
    tokens: list[int]
    advantage: float
    loss_weight: float
    values: TokenValues


class LossDerivatives:
    """Collects the derivatives of one update's loss. They stay on the device unless recorded."""

    def __init__(self, groups: Sequence[Group], ranks: ProcessGroup) -> None:
        self._groups, self._ranks = groups, ranks
        self._parts: list[tuple[list[TrainSample], Tensor]] = []

    def backward(self, loss: Tensor, batch: MicroBatch, outputs: PolicyOutputs) -> None:
        """Run a micro-batch's backward pass, and note the derivatives that it starts from."""
        logprobs, uncut = outputs.logprobs, outputs.uncut_logprobs
        logprobs.retain_grad()
        uncut.retain_grad()
        (loss * self._ranks.world_size).backward()  # FSDP averages over the ranks
        found = [logprobs.grad, None if uncut is logprobs else uncut.grad]
        derivatives = [torch.zeros_like(logprobs) if each is None else each for each in found]
        values = torch.stack([batch.sampler_logprobs, logprobs.detach(), *derivatives])
        self._parts.append((batch.samples, values))

    def turns(self) -> list[RecordedTurn]:
        """Return the turns of all the ranks, in the batch's order. Every rank must call this."""
        places = {
            id(turn): (group_index, episode, turn_index)
            for group_index, group in enumerate(self._groups)
            for episode, trajectory in enumerate(group.payload)
            for turn_index, turn in enumerate(trajectory.turns)
        }
        turns = []
        for samples, stacked in self._parts:
            lengths = [len(sample.turn.completion.tokens) for sample in samples]
            for sample, part in zip(samples, stacked.cpu().split(lengths, 1), strict=True):
                if sample.loss_weight:  # or it is a filler
                    turn, rows = sample.turn, part.numpy()
                    values = TokenValues(*rows[:2], *rows[2:] / self._ranks.world_size)
                    ids, weights = (turn.context, turn.completion.tokens), sample.loss_weight
                    turns.append(
                        RecordedTurn(places[id(turn)], *ids, sample.advantage, weights, values)
                    )
        return sorted(chain(*self._ranks.gather(turns)), key=lambda turn: turn.place)


def record_update(
    recorder: UpdateRecorder,
    policy: PolicyModel,
    llm: LLMConfig,
    turns: list[RecordedTurn],
    ranks: ProcessGroup,
) -> None:
    """Record the weights, which under LoRA are only the adapter's, and the update's turns."""
    source = ModelSource(llm.model, llm.revision)
    settings = llm.model_dump(include=_SETTINGS) | {
        "dtype": str(policy.dtype).removeprefix("torch."),
        "gradient_checkpointing": policy.recomputes,
        "micro_batch_tokens": llm.micro_batch_tokens,
    }
    about = {"llm": settings, "uncut": policy.uncut, "on_gpu": policy.device.type != "cpu"}

    def parts() -> Iterator[WriteFiles]:
        if not ranks.rank:
            yield partial(_write, without_secrets(about), turns, source)
        yield from saving.model_files(policy.model, source, ranks, None)

    saved = [p for p in policy.model.parameters() if p.requires_grad or not llm.lora_rank]
    tokens = sum(len(turn.context) + 4 * len(turn.tokens) for turn in turns)
    weights = sum(parameter.numel() * parameter.element_size() for parameter in saved)
    recorder.record(weights + _BYTES_A_TOKEN * tokens, parts())


def read_update(folder: Path) -> tuple[dict[str, Any], list[RecordedTurn]]:
    """Return what `record_update` wrote: the learner's settings, and the turns."""
    about = json.loads((folder / _SAMPLES).read_bytes())
    described = about.pop("turns")
    ends = np.cumsum([len(turn["tokens"]) for turn in described])
    columns = load_file(folder / _TOKENS)
    split = [np.split(columns[name], ends[:-1]) for name in TokenValues._fields]
    return about, [
        RecordedTurn(**turn | {"place": tuple(turn["place"]), "values": TokenValues(*values)})
        for turn, *values in zip(described, *split, strict=True)
    ]


def _write(
    about: dict[str, Any], turns: list[RecordedTurn], source: ModelSource, folder: Path
) -> None:
    if remembered():
        texts = source.tokenizer().batch_decode([turn.context + turn.tokens for turn in turns])
        if any(hide_remembered(text) != text for text in texts):
            raise InputError(
                "its tokens spell one of the run's secrets, which are never stored; "
                "keep that secret out of the prompts and of the environment's replies"
            )
    described = [{k: v for k, v in vars(turn).items() if k != "values"} for turn in turns]
    (folder / _SAMPLES).write_text(json.dumps(about | {"turns": described}))
    columns = map(np.concatenate, zip(*(turn.values for turn in turns), strict=True))
    save_file(dict(zip(TokenValues._fields, columns, strict=True)), folder / _TOKENS)
