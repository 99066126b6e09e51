"""From one declared op to `jflow.f`, `Tensor.f`, `Tensor.f_` and `out=`."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

from jflow.core.dispatch import OMITTED, apply
from jflow.core.mutation import assign_out, assign_result
from jflow.core.tensor import Tensor
from jflow.engine.scope import threads, without_autocast
from jflow.ops.declare import Op

F = TypeVar("F", bound=Callable[..., Any])

METHODS: dict[str, Any] = {}  # the hand-written methods and properties, for the stub
_SYNONYMS = {"axis": "dim", "keepdims": "keepdim"}


def attach(name: str, member: Any) -> None:
    METHODS[name] = member
    setattr(Tensor, name, member)


def method(function: F) -> F:
    """Make `function` a method of `Tensor` too."""
    attach(function.__name__, function)
    return function


def in_place(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Give `Tensor` the method `function_`, and return it."""
    return method(in_place_form(function))


def in_place_form(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    name = f"{function.__name__}_"

    @wraps(function)
    def update(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if threads.autocast is not None:
            return without_autocast(update, input, *args, **kwargs)
        return assign_result(input, function(input, *args, **kwargs), name)

    update.__name__ = update.__qualname__ = name
    return update


def function_form(op: Op) -> Callable[..., Any]:
    positions = {name: at for at, name in enumerate(op.roles)}
    positions |= {new: positions[old] for new, old in _SYNONYMS.items() if old in positions}
    last, variadic = len(op.roles) - 1, op.variadic

    def function(*args: Any, **kwargs: Any) -> Any:
        if variadic and len(args) > last and not isinstance(args[last], list | tuple):
            args = (*args[:last], args[last:])
        if not kwargs:
            return apply(op, args)
        out, placed = kwargs.pop("out", None), list(args)
        for name, arg in kwargs.items():
            at = positions.get(name)
            if at is None or at < len(args):
                problem = "has no argument" if at is None else "got two values for"
                raise TypeError(f"{op.name}() {problem} `{name}`")
            placed += [OMITTED] * (at + 1 - len(placed))
            placed[at] = arg
        return (
            apply(op, placed) if out is None else deliver(without_autocast(apply, op, placed), out, op.name)
        )

    function.__name__ = function.__qualname__ = op.name
    function.__doc__, function.__module__ = op.kernel.__doc__, "jflow.core.functions"
    function.__signature__ = op.signature  # type: ignore[attr-defined]
    return function


def deliver(result: Any, out: Any, name: str) -> Any:
    """`result`, or `out` once it holds it."""
    if out is None:
        return result
    if isinstance(result, Tensor):
        return assign_out(out, result, name)
    filled = [assign_out(target, part, name) for target, part in zip(out, result, strict=True)]
    return getattr(type(result), "_make", tuple)(filled)
