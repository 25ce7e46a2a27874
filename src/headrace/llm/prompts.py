"""Turning rows into token ids: once, and before any model loads."""

from typing import Any

import jinja2
import numpy as np
from numpy.typing import NDArray

from headrace.config.llm import LLMConfig
from headrace.errors import InputError
from headrace.llm.data import Dataset
from headrace.llm.types import Message

_ROWS_AT_ONCE = 1024


class Prompts:
    def __init__(self, dataset: Dataset, tokenizer: Any, context: int | None, llm: LLMConfig):
        self.dataset = dataset
        self.tokens: dict[int, NDArray[np.int32]] = {}
        """By row; a skipped row has no entry."""
        self.notes: list[str] = []
        self._tokenizer = tokenizer
        self._llm = llm
        self._templated = llm.chat_template and bool(tokenizer.chat_template)
        if llm.chat_template_args and not self._templated:
            raise InputError(f"llm.chat_template_args is set, but {llm.model} has no chat template")

        limit, why = _longest_prompt(context, llm)
        too_long: list[tuple[int, int]] = []
        for start in range(0, len(dataset.rows), _ROWS_AT_ONCE):
            rows = range(start, min(start + _ROWS_AT_ONCE, len(dataset.rows)))
            for row, ids in zip(rows, self._encode(rows), strict=True):
                if not ids:
                    raise InputError(f"{dataset.where(row)}: the prompt has no tokens")
                if limit is not None and len(ids) > limit:
                    too_long.append((row, len(ids)))
                else:
                    self.tokens[row] = np.array(ids, np.int32)
        if not too_long:
            return
        row, length = too_long[0]
        count = f"{len(too_long)} of {len(dataset.rows)} prompts"
        if not llm.skip_long_prompts or not self.tokens:
            fix = "set llm.skip_long_prompts=true" if self.tokens else "raise the limit"
            raise InputError(
                f"{dataset.where(row)}: the prompt has {length} tokens, and the limit is {limit} "
                f"({why}); {count} exceed it. Shorten them, or {fix}"
            )
        self.notes.append(f"skipped {count} in {dataset.source}: over {limit} tokens ({why})")

    def messages(self, row: int) -> list[Message]:
        prompt = self.dataset.rows[row][self._llm.prompt_key]
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if self._llm.system_prompt and messages[0]["role"] != "system":
            return [{"role": "system", "content": self._llm.system_prompt}, *messages]
        return list(messages)

    def _encode(self, rows: range) -> list[list[int]]:
        texts = [self._chat_text(row) if self._templated else self._raw_text(row) for row in rows]
        # A template writes its own special tokens; adding them again would double the BOS.
        encoded = self._tokenizer(texts, add_special_tokens=not self._templated, verbose=False)
        ids: list[list[int]] = encoded["input_ids"]
        bos = self._tokenizer.bos_token_id
        if not self._templated:  # raw text may spell out the BOS that the tokenizer also adds
            ids = [each[1:] if each[:2] == [bos, bos] else each for each in ids]
        return ids

    def _chat_text(self, row: int) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                self.messages(row),
                tokenize=False,
                add_generation_prompt=True,
                **self._llm.chat_template_args,
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            message = f"{self.dataset.where(row)}: the model's chat template refuses it: {error}"
            raise InputError(message) from None
        return text

    def _raw_text(self, row: int) -> str:
        prompt = self.dataset.rows[row][self._llm.prompt_key]
        if not isinstance(prompt, str):
            why = "the model has none" if self._llm.chat_template else "llm.chat_template is false"
            raise InputError(
                f"{self.dataset.where(row)}: chat messages need a chat template, and {why}; "
                "give the prompt as a string"
            )
        return f"{self._llm.system_prompt}\n\n{prompt}" if self._llm.system_prompt else prompt


def _longest_prompt(context: int | None, llm: LLMConfig) -> tuple[int | None, str]:
    room = None if context is None else context - llm.max_new_tokens
    if room is not None and room < 1:
        raise InputError(
            f"llm.max_new_tokens={llm.max_new_tokens} leaves no room for a prompt in the model's "
            f"context of {context} tokens; lower it"
        )
    if llm.max_prompt_tokens and (room is None or llm.max_prompt_tokens <= room):
        return llm.max_prompt_tokens, "llm.max_prompt_tokens"
    return room, f"the model's context of {context} less llm.max_new_tokens"
