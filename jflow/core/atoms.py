"""Values that cannot change, as parts of a key."""

from __future__ import annotations

import weakref
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np

from jflow.core.dtypes import dtype
from jflow.core.layout import memory_format
from jflow.core.tensor import Size
from jflow.engine.devices import device
from jflow.engine.placements import sbp

_BY_VALUE = (
    type(None),
    int,
    str,
    bytes,
    Size,
    range,
    Enum,
    dtype,
    device,
    memory_format,
    np.dtype,
    PurePath,
    sbp,
)
_BY_TEXT = (float, complex, np.generic, type(...))  # which tells 0.0 from -0.0, and has NaN equal to itself


def atom_key(value: Any) -> tuple[type, Any] | None:
    """Equal for values that no code could tell apart, and None for what is not such a value."""
    if isinstance(value, _BY_VALUE):
        return type(value), value
    if isinstance(value, _BY_TEXT):
        return type(value), str(value)
    if type(value) is slice and all(parts := tuple(map(atom_key, (value.start, value.stop, value.step)))):
        return slice, parts
    return None


class Identity:
    """Stands in a key for an object that cannot be looked into, and where it can, lets that object die."""

    def __init__(self, target: Any) -> None:
        self._id = id(target)
        self._target = weakref.ref(target) if type(target).__weakrefoffset__ else lambda: target

    @property
    def target(self) -> Any:
        return self._target()

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self.target is not None and other.target is self.target
