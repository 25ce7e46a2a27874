"""The model as the learner sees it: a micro-batch in, its tokens' logprobs out."""

import functools

import torch
from torch import Tensor

from headrace.llm.architecture import enable_shortcuts, head
from headrace.llm.attention import TreeAttention
from headrace.llm.batches import MicroBatch
from headrace.llm.hub import Model
from headrace.llm.logprobs import chosen_logprobs


class Policy:
    def __init__(self, model: Model, dtype: torch.dtype, temperature: float) -> None:
        self.model = model
        self.shortcuts = enable_shortcuts(model)
        self._dtype = dtype
        self._temperature = temperature

    def logprobs(self, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """Logprobs and entropies. A model that cannot be packed takes one sequence at a time."""
        model, device = self.model, self.model.device
        tokens = torch.from_numpy(batch.tree.tokens).to(device)[None]
        to_logits = functools.partial(head, model) if self.shortcuts.separate_head else Tensor.float
        with torch.autocast(device.type, torch.bfloat16, enabled=self._dtype == torch.bfloat16):
            if not self.shortcuts.no_packing:
                states = TreeAttention(batch.tree, device).run(model)
            elif self.shortcuts.separate_head:
                states = model.base_model(input_ids=tokens, use_cache=False)[0][0]
            else:
                states = model(input_ids=tokens, use_cache=False).logits[0]
            vocabulary = model.config.get_text_config().vocab_size
            return chosen_logprobs(
                to_logits, states, batch.nodes, batch.tokens, self._temperature, vocabulary
            )
