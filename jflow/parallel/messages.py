"""Sending a value to one rank, and receiving it. No other rank takes part."""

from __future__ import annotations

import threading
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np

from jflow.engine import ranks, schedule, transfers
from jflow.engine.binding import binder
from jflow.engine.devices import CPU, device
from jflow.engine.stages import Exchange
from jflow.engine.values import Spec, Value
from jflow.parallel.channels import Label, Message, inbox, outbox
from jflow.parallel.groups import ProcessGroup, world
from jflow.parallel.programs import settle

INTERNAL = -1  # the tag of jflow's own messages, which so overtake the user's

_arrived: defaultdict[tuple[int, Label], deque[Value]] = defaultdict(deque)  # by sender and label
_reserved: Counter[tuple[int, Label]] = Counter()  # how many of the first of those belong to posted receives
_receiving: defaultdict[int, threading.Lock] = defaultdict(threading.Lock)


class _Send(Exchange):
    has_effects = True

    def __init__(self, spec: Spec, dst: int, label: Label) -> None:
        super().__init__("send", spec.device, [spec], (), binder.settings)
        self.dst, self.label, self.outputs = dst, label, ()
        self.what = f"send({spec}) to rank {dst}"

    def perform(self, values: list[Value]) -> list[Value]:
        settle(values)
        own = ranks.identity().rank
        if self.dst == own:
            _arrived[own, self.label].append(transfers.move(values[0], self.device))
        else:
            outbox(own, self.dst).put(Message(self.label, values[0]), self.what)
        return []


class _Recv(Exchange):
    """It takes all its messages before it checks any, so that none is left for a later call to mistake."""

    has_effects = True

    def __init__(
        self, sources: tuple[int, ...], specs: tuple[Spec, ...], label: Label, later: int | None
    ) -> None:
        super().__init__("recv", specs[0].device, [], (), binder.settings)
        self.sources, self.outputs = [world().index(src, "src") for src in sources], specs
        self.label, self.later = label, later
        for spec in specs:
            spec.device.jax  # noqa: B018 - a missing GPU must not cost the message

    def perform(self, values: list[Value]) -> list[Value]:
        received = [_next(src, self.label, self.later) for src in self.sources]
        return [
            as_expected(value, src, spec.shape, spec.dtype, spec.device)
            for value, src, spec in zip(received, self.sources, self.outputs)
        ]


class _Reserve(Exchange):
    has_effects = True

    def __init__(self, src: int, label: Label) -> None:
        super().__init__("irecv", CPU, [], (), binder.settings)
        self.key = world().index(src, "src"), label
        self.outputs = (Spec((0,), np.dtype(bool), CPU),)  # a replay needs each stage to have an operand

    def perform(self, values: list[Value]) -> list[Value]:
        _reserved[self.key] += 1
        return [Value.from_host(np.empty(0, bool))]


_send_call, _recv_call = lru_cache(maxsize=1024)(_Send), lru_cache(maxsize=1024)(_Recv)
_reserve_call = lru_cache(maxsize=1024)(_Reserve)


def _next(src: int, label: Label, later: int | None = None) -> Value:
    """The first message that is not reserved, or the reserved one that has `later` ones after it."""
    own, key = ranks.identity().rank, (src, label)
    with _receiving[src]:
        at = _reserved[key]
        if later is not None:
            at -= later + 1
            _reserved[key] -= 1
            if not _reserved[key]:
                del _reserved[key]
        while len(_arrived.get(key, ())) <= at:
            if src == own:
                raise RuntimeError(f"rank {own} would wait for itself for ever: send before you recv")
            message = inbox(src, own).get()
            _arrived[src, message.label].append(message.value)
        waiting = _arrived[key] if len(_arrived[key]) > 1 else _arrived.pop(key)
        value = waiting[at]
        del waiting[at]
        return value


def as_expected(value: Value, src: int, shape: object, dtype: object, place: device | None) -> Value:
    """A received value on `place`, if it has that shape and dtype. None stands for any."""
    spec = value.spec
    for name, expected, found in (("shape", shape, spec.shape), ("dtype", dtype, spec.dtype)):
        if expected is not None and expected != found:
            raise RuntimeError(
                f"recv expected {name} {expected}, but rank {src} sent {spec}. That message is dropped"
            )
    return value if place is None or place is spec.device else transfers.move(value, place)


def label_of(tag: int, group: ProcessGroup | None) -> Label:
    return (group or world()).key, tag


def send(value: Value, dst: int, tag: int = INTERNAL, group: ProcessGroup | None = None) -> None:
    """It returns without waiting for `dst`."""
    _send_call(value.spec, world().index(dst, "dst"), label_of(tag, group))([value])


def recv(src: int, spec: Spec | None = None, tag: int = INTERNAL, group: ProcessGroup | None = None) -> Value:
    """The next value from `src` with this tag and group. A replay needs the `spec`."""
    if spec is not None:
        return _recv_call((src,), (spec,), label_of(tag, group), None)([])[0]
    schedule.leave_capture("receives a tensor without naming its shape, dtype and device")
    return _next(world().index(src, "src"), label_of(tag, group))


def recv_each(group: ProcessGroup, specs: Sequence[Spec]) -> list[Value]:
    return _recv_call(group.ranks, tuple(specs), label_of(INTERNAL, group), None)([])


def reserve(src: int, label: Label) -> None:
    """Keep the next message from `src` for `recv_reserved`. Other receives pass over it."""
    _reserve_call(src, label)([])


def recv_reserved(src: int, spec: Spec, label: Label, later: int) -> Value:
    """Counting the `later` reservations, and not the earlier, lets a replay leave its caller's alone."""
    return _recv_call((src,), (spec,), label, later)([])[0]


def send_bytes(data: bytes, targets: Iterable[int], group: ProcessGroup, tag: int = INTERNAL) -> None:
    value = Value.from_host(np.frombuffer(data, np.uint8))
    for target in targets:
        send(value, target, tag, group)


def recv_bytes(src: int, group: ProcessGroup, tag: int = INTERNAL) -> bytes:
    return transfers.peek(recv(src, None, tag, group)).tobytes()
