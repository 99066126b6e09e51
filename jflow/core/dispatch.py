"""The one path from tensors to a kernel: find its call, record it, and tape it if a gradient is needed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any

import numpy as np

from jflow.core import dtypes
from jflow.core.tensor import Tensor, wrap
from jflow.engine import schedule
from jflow.engine.binding import OpCall, Static, binder
from jflow.engine.conditions import record_unless
from jflow.engine.devices import CPU, device
from jflow.engine.levels import is_per_device
from jflow.engine.recording import evaluate, record
from jflow.engine.scope import threads
from jflow.engine.tape import CallNode, Edge, move_tracked
from jflow.engine.values import Numbers, Value
from jflow.ops.declare import Op, Role

OMITTED: Any = object()  # an argument left at its default
NUMBERS: tuple[type, ...] = (float, int, bool, complex)
_LISTS = (list, tuple)
_DYNAMIC = repeat(False)
_edge = attrgetter("_edge")


def apply(op: Op, args: Sequence[Any], placement: device | None = None) -> Any:
    """Call `op` on positional `args`. An op that takes no tensor needs a `placement`."""
    key: list[Any] = [op, placement, len(args), threads.autocast]
    tensors: list[Tensor] = []
    values: list[Value] = []
    numbers: list[Any] = []
    _gather(args, op.statics, key, tensors, values, numbers)
    try:
        call = binder.memo.get(tuple(key))
    except TypeError:  # a static argument that is not yet hashable
        call = None
    if call is None:
        plain, placement = _plain_arguments(op, args, placement)
        if any(new is not old for new, old in zip(plain, args)):
            return apply(op, plain, placement)
        call = binder.bind(op, _template(op, args), placement, threads.autocast)
        binder.remember(tuple(key), call)
    packed = Numbers(numbers) if numbers else None

    node = None
    if op.differentiable and threads.grad_enabled and any(edges := [*map(_edge, tensors)]):
        if threads.scope.after_backward:
            notice_forward(edges)
        outputs = record(call, values, packed)
        node = CallNode(call, values, packed, edges, outputs)
    elif call.updated and threads.skip is not None:
        outputs = record_unless(threads.skip, call, values, packed)
    else:
        outputs = evaluate(call, values, packed)

    if call.updated:
        for at, value in zip(call.updated, outputs[-len(call.updated) :]):
            storage = tensors[at]._storage
            if storage.value is values[at]:
                storage.value = value if value.level is None else value.level.store(storage, value)
            else:
                storage.write(tensors[at]._layout, value)
        del outputs[-len(call.updated) :]
    if call.structure is None:
        return wrap(outputs[0], (node, 0) if node and call.differentiable[0] else None)
    return call.structure([_result(call, node, at, value) for at, value in enumerate(outputs)])


def _result(call: OpCall, node: CallNode | None, at: int, value: Value) -> Tensor:
    return wrap(value, (node, at) if node and call.differentiable[at] else None)


def notice_forward(edges: Iterable[Edge | None]) -> None:
    """After a backward pass, taping a parameter again begins the next forward pass."""
    if any(edge[0].is_leaf for edge in edges if edge):
        schedule.begin_forward()


def _gather(
    args: Iterable[Any],
    statics: Iterable[bool],
    key: list[Any],
    tensors: list[Tensor],
    values: list[Value],
    numbers: list[Any],
) -> None:
    for arg, static in zip(args, statics):
        if static:
            key += tuple(arg) if type(arg) is list else arg, type(arg)
        elif isinstance(arg, Tensor):
            value = arg._storage.value
            if value is None or arg._layout is not None:
                arg._history()
                value = arg._read()
            tensors.append(arg)
            values.append(value)
            key.append(value.spec)
        elif type(arg) in NUMBERS:
            if type(arg) is int and not -(2**63) <= arg < 2**63:
                raise RuntimeError(f"the integer {arg} does not fit in int64; write it as a float")
            numbers.append(arg)
            key.append(type(arg))
        elif arg is None or arg is OMITTED:
            key.append(arg)
        elif isinstance(arg, _LISTS):
            key.append(len(arg))
            _gather(arg, _DYNAMIC, key, tensors, values, numbers)
        else:
            key.append(...)  # never memoised: `_plain_arguments` converts or refuses it


def _plain_arguments(op: Op, args: Sequence[Any], placement: device | None) -> tuple[list[Any], device]:
    """`args` with NumPy's types and stray tensors converted, and the device that the op runs on."""
    if len(args) > len(op.roles):
        raise TypeError(f"{op.name}() takes at most {len(op.roles)} arguments, but got {len(args)}")
    plain = [_plain_static(arg) if static else _plain_input(op, arg) for arg, static in zip(args, op.statics)]
    tensors = [
        t for arg in plain for t in (arg if isinstance(arg, list | tuple) else [arg]) if isinstance(t, Tensor)
    ]
    target = placement or _meeting_place([tensor.device for tensor in tensors])
    mixes = is_per_device()  # there every tensor is on the same device, whatever it says
    if mixes and placement is None:
        target = _label(op, plain, tensors)

    def placed(arg: Any, role: Role) -> Any:
        if isinstance(arg, list | tuple):
            return _rebuilt(arg, [placed(each, role) for each in arg])
        if not isinstance(arg, Tensor) or arg.device is target:
            return arg
        if mixes and role is not Role.STATE:
            return moved(arg, target)
        if target.is_global and (arg.device is not CPU or arg.ndim or role is Role.STATE):
            raise RuntimeError(
                f"{op.name}: expected all tensors on one placement, but got {target} and {arg.device}; "
                "move one with .to_global(placement, sbp)"
            )
        if arg.device is not CPU or role is Role.STATE or (arg.ndim and role is not Role.INDEX):
            raise RuntimeError(
                f"{op.name}: expected all tensors on one device, but got {target} and {arg.device}; "
                "move one with .to(device)"
            )
        return moved(arg, target)

    return [placed(arg, role) for arg, role in zip(plain, op.roles.values())], target


def _meeting_place(places: list[device]) -> device:
    """The first placement or, without one, the first GPU."""
    return max(places, key=lambda place: (place.is_global, place is not CPU), default=CPU)


def _label(op: Op, args: Sequence[Any], tensors: list[Tensor]) -> device:
    """In per-device code: the device of what the op updates, or else a local one if there is any."""
    for arg, role in zip(args, op.roles.values()):
        for state in (arg if isinstance(arg, _LISTS) else [arg]) if role is Role.STATE else ():
            if isinstance(state, Tensor):
                return state.device
    places = [tensor.device for tensor in tensors]
    return _meeting_place([place for place in places if not place.is_global] or places)


def moved(tensor: Tensor, target: device) -> Tensor:
    return wrap(*move_tracked((tensor._read(), tensor._history() if threads.grad_enabled else None), target))


def _rebuilt(sequence: Any, items: list[Any]) -> Any:
    """`sequence` itself if `items` are its own."""
    return sequence if all(new is old for new, old in zip(items, sequence)) else tuple(items)


def _plain_static(arg: Any) -> Any:
    if isinstance(arg, Tensor | np.ndarray | np.generic):
        return arg.tolist()
    if isinstance(arg, list | tuple):
        return _rebuilt(arg, [tuple(new) if type(new) is list else new for new in map(_plain_static, arg)])
    return arg


def _plain_input(op: Op, arg: Any) -> Any:
    if isinstance(arg, list | tuple):
        return _rebuilt(arg, [_plain_input(op, each) for each in arg])
    if arg is None or arg is OMITTED or isinstance(arg, Tensor) or type(arg) in NUMBERS:
        return arg
    if isinstance(arg, np.ndarray):
        return wrap(Value.from_host(np.array(arg, dtypes.of(arg.dtype).numpy)))
    if isinstance(arg, np.generic) and type(arg.item()) in NUMBERS:
        return arg.item()
    for number in NUMBERS:
        if isinstance(arg, number):
            return number(arg)
    raise TypeError(f"{op.name}() expected a tensor or a number, but got {type(arg).__name__}")


def _template(op: Op, args: Sequence[Any]) -> tuple[Any, ...]:
    def describe(arg: Any) -> Any:
        if isinstance(arg, list | tuple):
            return tuple(map(describe, arg))
        return arg._spec if isinstance(arg, Tensor) else None if arg is None else type(arg)

    template = []
    padded = [*args, *[OMITTED] * (len(op.roles) - len(args))]
    for arg, static, parameter in zip(padded, op.statics, op.signature.parameters.values()):
        if arg is OMITTED:
            if parameter.default is parameter.empty:
                raise TypeError(f"{op.name}() is missing its argument `{parameter.name}`")
            arg, static = parameter.default, True
        elif (
            not static and isinstance(arg, list | tuple) != op.takes_list(parameter.name) and arg is not None
        ):
            raise TypeError(f"{op.name}() cannot take a {type(arg).__name__} as `{parameter.name}`")
        if isinstance(arg, dtypes.dtype) or (parameter.name == "dtype" and arg is not None):
            arg = dtypes.of(arg).numpy
        if (
            static
            and type(arg) is not tuple
            and isinstance(arg, list | tuple)
            and not hasattr(arg, "_fields")
        ):
            arg = tuple(arg)
        template.append(Static(arg, type(arg)) if static else describe(arg))
    return tuple(template)
