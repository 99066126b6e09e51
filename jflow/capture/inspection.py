"""Whether code could tell a Python number from a tracer, and so take another path without any error."""

from __future__ import annotations

import builtins
import dis
from collections.abc import Iterator
from inspect import getattr_static
from types import CodeType, ModuleType
from typing import Any, get_args

import jax

_NUMBERS = frozenset({int, float, complex})
_ARRAY_ATTRIBUTES = ("shape", "ndim", "dtype", "__array__", "__len__", "__iter__")


def numbers_told_apart(code: CodeType, namespace: dict[str, Any]) -> frozenset[type]:
    """The kinds of number whose type `code` may test. It errs towards too many."""
    instructions = list(dis.get_instructions(code))
    steps = {each.opname for each in instructions}
    words = {each.argval for each in instructions if isinstance(each.argval, str)}
    named = list(_named_values(instructions, namespace))
    classes = [cls for value in named for cls in _classes(value)]
    if (
        type in classes
        or words & {"__class__", "isscalar"}
        or (words & {"hasattr", "getattr"} and words.intersection(_ARRAY_ATTRIBUTES))
        or ("CHECK_EXC_MATCH" in steps and any(cls in TypeError.__mro__ for cls in classes))
        or any(getattr_static(value, "dispatch", None) and callable(value) for value in named)
    ):
        return _NUMBERS
    if "isinstance" not in words and "MATCH_CLASS" not in steps:
        return frozenset()
    return frozenset(kind for kind in _NUMBERS if not classes or any(_parts(cls, kind) for cls in classes))


def _named_values(instructions: list[dis.Instruction], namespace: dict[str, Any]) -> Iterator[Any]:
    """The globals that the code names, and what it names in those that are modules."""
    value = None
    for each in instructions:
        if each.opname == "LOAD_GLOBAL":
            value = namespace.get(each.argval, vars(builtins).get(each.argval))
        elif each.opname == "LOAD_ATTR" and isinstance(value, ModuleType):
            value = vars(value).get(each.argval)
        elif each.opname != "EXTENDED_ARG":
            value = None
        yield value


def _classes(value: Any) -> list[type]:
    """Those in a second argument of `isinstance`."""
    if isinstance(value, type):
        return [value]
    return [cls for part in (value if type(value) is tuple else get_args(value)) for cls in _classes(part)]


def _parts(cls: type, kind: type) -> bool:
    """Whether `cls` has just one of a number and its tracer among its instances."""
    try:
        return issubclass(kind, cls) != (cls is jax.Array or issubclass(jax.core.Tracer, cls))
    except TypeError:  # a protocol, which judges only instances
        return True
