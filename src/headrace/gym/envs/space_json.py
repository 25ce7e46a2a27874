"""Gymnasium spaces as JSON, so that loading a policy needs neither its environment nor pickle."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces


def to_json(space: Space[Any]) -> dict[str, Any]:
    match space:
        case spaces.Box():
            bounds = {"low": _bound(space.low), "high": _bound(space.high)}
            return {"type": "Box", "shape": space.shape, "dtype": str(space.dtype), **bounds}
        case spaces.Discrete():
            count = {"n": int(space.n), "start": int(space.start)}
            return {"type": "Discrete", **count, **_dtype(space)}
        case spaces.MultiDiscrete():
            counts = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
            return {"type": "MultiDiscrete", **counts, **_dtype(space)}
        case spaces.MultiBinary():
            return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
        case spaces.Dict():
            return {"type": "Dict", "items": [[key, to_json(part)] for key, part in space.items()]}
        case spaces.Tuple():
            return {"type": "Tuple", "items": [to_json(part) for part in space]}
    raise TypeError(space)


def from_json(record: dict[str, Any]) -> Space[Any]:
    typed = {"dtype": record["dtype"]} if "dtype" in record else {}
    match record["type"]:
        case "Box":
            shape, dtype = tuple(record["shape"]), record["dtype"]
            low, high = (
                np.broadcast_to(np.array(record[end], dtype), shape).copy()
                for end in ("low", "high")
            )
            return spaces.Box(low, high, shape, dtype)
        case "Discrete":
            return spaces.Discrete(record["n"], start=record["start"], **typed)
        case "MultiDiscrete":
            return spaces.MultiDiscrete(record["nvec"], start=record["start"], **typed)
        case "MultiBinary":
            return spaces.MultiBinary(record["n"])
        case "Dict":
            return spaces.Dict([(key, from_json(part)) for key, part in record["items"]])
    return spaces.Tuple([from_json(part) for part in record["items"]])


def _dtype(space: Space[Any]) -> dict[str, str]:
    """Record a discrete space's dtype unless it is the default, which older `Discrete`s imply."""
    return {} if space.dtype == np.int64 else {"dtype": str(space.dtype)}


def _bound(values: np.ndarray[Any, Any]) -> Any:
    """Encode a bound, as one value if all are equal. Floats become text: JSON has no infinity."""
    values = np.unique(values)[0] if len(np.unique(values)) == 1 else values
    return (values.astype(str) if values.dtype.kind == "f" else values).tolist()
