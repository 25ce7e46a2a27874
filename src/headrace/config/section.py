"""The base class and the field types that the sections of the settings share."""

import os
import re
from typing import Annotated, Any

import pydantic
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr, field_validator

from headrace.config.limits import require_small
from headrace.config.schema import describe
from headrace.diagnose.redact import redact, remember
from headrace.errors import InputError

BUILTIN = "builtin:"  # The prefix of a data set that Headrace generates.
HUB = "hf:"  # The prefix of a data set on the Hugging Face Hub.
REASONING_GYM = "reasoning-gym:"  # The prefix of rows that the library of that name generates.
EPISODES = f"{BUILTIN}episodes"  # Rows of only a seed, for an environment that sets the task.
BUILT_IN_OPPONENTS = "random", "self"  # Any other `eval.opponent` is a path.

Text = Annotated[str, Field(min_length=1)]
Location = Annotated[
    Text, BeforeValidator(lambda v: os.fspath(v) if isinstance(v, os.PathLike) else v)
]
Names = BeforeValidator(lambda v: re.findall(r"[\w-]+", v) if isinstance(v, str) else v)
"""Lets a list of names be typed as `a,b`, or as `[a, b]` after a shell has removed its quotes."""


class Section(BaseModel):
    """A table of settings that refuses unknown keys, and validates every assignment."""

    model_config = ConfigDict(
        extra="forbid",
        allow_inf_nan=False,
        hide_input_in_errors=True,  # a traceback would show secrets
        validate_assignment=True,
        use_attribute_docstrings=True,
    )

    _secrets: frozenset[str] = PrivateAttr(frozenset())
    """The run's secrets. Workers get only some sections, and must still hide them all."""

    def __setstate__(self, state: dict[Any, Any]) -> None:
        super().__setstate__(state)
        remember(self._secrets)

    def __repr__(self) -> str:
        return redact(super().__repr__())

    def __str__(self) -> str:
        return redact(super().__str__())

    def __setattr__(self, name: str, value: Any) -> None:
        require_small({name: value})
        try:
            super().__setattr__(name, value)
        except pydantic.ValidationError as error:
            raise InputError(describe(error, type(self))) from error

    @field_validator("*", mode="before")
    @classmethod
    def _no_bool_for_number(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        # pydantic would read `steps = true` as 1.
        field = cls.model_fields.get(str(info.field_name))
        if isinstance(value, bool) and field and field.annotation not in (bool, bool | None):
            raise ValueError(f"cannot be {str(value).lower()}")
        return value
