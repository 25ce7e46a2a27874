"""What every section of the settings shares."""

from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator

BUILTIN = "builtin:"  # marks a data set that is generated


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        allow_inf_nan=False,
        validate_assignment=True,
        use_attribute_docstrings=True,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _no_bool_for_number(cls, value: Any, info: ValidationInfo) -> Any:
        # pydantic would read `steps = true` as 1.
        if (
            isinstance(value, bool)
            and cls.model_fields[str(info.field_name)].annotation is not bool
        ):
            raise ValueError(f"cannot be {str(value).lower()}")
        return value
