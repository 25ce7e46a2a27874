"""The settings models, seen as a flat list of dotted names."""

from typing import get_args

from pydantic import BaseModel
from pydantic.fields import FieldInfo


def settings_of(model: type[BaseModel], prefix: str = "") -> dict[str, FieldInfo]:
    found: dict[str, FieldInfo] = {}
    for name, field in model.model_fields.items():
        kind = next(iter(get_args(field.annotation)), field.annotation)  # a section may be optional
        if isinstance(kind, type) and issubclass(kind, BaseModel):
            found |= settings_of(kind, f"{prefix}{name}.")
        else:
            found[prefix + name] = field
    return found
