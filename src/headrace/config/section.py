"""What every section of the settings shares."""

import re
from typing import Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from headrace.config.problems import describe
from headrace.errors import InputError

BUILTIN = "builtin:"  # marks a data set that is generated
HUB = "hf:"  # and one on the Hugging Face hub
Names = BeforeValidator(lambda v: re.findall(r"[\w-]+", v) if isinstance(v, str) else v)
"""Lets a list of names be typed as `a,b`, or as `[a, b]` once a shell has eaten its quotes."""


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        allow_inf_nan=False,
        validate_assignment=True,
        use_attribute_docstrings=True,
    )

    def __setattr__(self, name: str, value: Any) -> None:
        try:
            super().__setattr__(name, value)
        except ValidationError as error:
            raise InputError(describe(error, type(self))) from error

    @field_validator("*", mode="before")
    @classmethod
    def _no_bool_for_number(cls, value: Any, info: ValidationInfo) -> Any:
        # pydantic would read `steps = true` as 1.
        field = cls.model_fields.get(str(info.field_name))
        if isinstance(value, bool) and field and field.annotation not in (bool, bool | None):
            raise ValueError(f"cannot be {str(value).lower()}")
        return value
