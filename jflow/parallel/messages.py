"""Sending a value to one rank, and receiving it. No other rank takes part."""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from collections.abc import Sequence
from functools import lru_cache

from jflow.engine import ranks, schedule, transfers
from jflow.engine.binding import binder
from jflow.engine.devices import device
from jflow.engine.stages import Exchange
from jflow.engine.values import Spec, Value
from jflow.parallel.channels import Message, inbox, outbox
from jflow.parallel.groups import world
from jflow.parallel.programs import settle

INTERNAL = -1  # the tag of jflow's own messages, which so overtake the user's

_arrived: defaultdict[tuple[int, int], deque[Value]] = defaultdict(deque)  # by sender and tag
_receiving: defaultdict[int, threading.Lock] = defaultdict(threading.Lock)


class _Send(Exchange):
    has_effects = True

    def __init__(self, spec: Spec, dst: int, tag: int) -> None:
        super().__init__("send", spec.device, [spec], (), binder.settings)
        self.dst, self.tag, self.outputs = dst, tag, ()
        self.what = f"send({spec}) to rank {dst}"

    def perform(self, values: list[Value]) -> list[Value]:
        settle(values)
        own = ranks.identity().rank
        if self.dst == own:
            _arrived[own, self.tag].append(transfers.move(values[0], self.device))
        else:
            outbox(own, self.dst).put(Message(self.tag, values[0]), self.what)
        return []


class _Recv(Exchange):
    """It takes all its messages before it checks any, so that none is left for a later call to mistake."""

    has_effects = True

    def __init__(self, sources: tuple[int, ...], specs: tuple[Spec, ...], tag: int) -> None:
        super().__init__("recv", specs[0].device, [], (), binder.settings)
        self.sources, self.outputs, self.tag = [world().index(src, "src") for src in sources], specs, tag
        for spec in specs:
            spec.device.jax  # noqa: B018 - a missing GPU must not cost the message

    def perform(self, values: list[Value]) -> list[Value]:
        received = [_next(src, self.tag) for src in self.sources]
        return [
            as_expected(value, src, spec.shape, spec.dtype, spec.device)
            for value, src, spec in zip(received, self.sources, self.outputs)
        ]


_send_call, _recv_call = lru_cache(maxsize=1024)(_Send), lru_cache(maxsize=1024)(_Recv)


def _next(src: int, tag: int) -> Value:
    own = ranks.identity().rank
    with _receiving[src]:
        while (src, tag) not in _arrived:
            if src == own:
                raise RuntimeError(f"rank {own} would wait for itself for ever: send before you recv")
            message = inbox(src, own).get()
            _arrived[src, message.tag].append(message.value)
        waiting = _arrived[src, tag]
        return (waiting if len(waiting) > 1 else _arrived.pop((src, tag))).popleft()


def as_expected(value: Value, src: int, shape: object, dtype: object, place: device | None) -> Value:
    """A received value on `place`, if it has that shape and dtype. None stands for any."""
    spec = value.spec
    for name, expected, found in (("shape", shape, spec.shape), ("dtype", dtype, spec.dtype)):
        if expected is not None and expected != found:
            raise RuntimeError(
                f"recv expected {name} {expected}, but rank {src} sent {spec}. That message is dropped"
            )
    return value if place is None or place is spec.device else transfers.move(value, place)


def send(value: Value, dst: int, tag: int = INTERNAL) -> None:
    """It returns without waiting for `dst`."""
    _send_call(value.spec, world().index(dst, "dst"), tag)([value])


def recv(src: int, spec: Spec | None = None, tag: int = INTERNAL) -> Value:
    """The next value from `src` with this tag. Only with a `spec` can a compiled function replay it."""
    if spec is not None:
        return _recv_call((src,), (spec,), tag)([])[0]
    schedule.leave_capture("receives a tensor without naming its shape, dtype and device")
    return _next(world().index(src, "src"), tag)


def recv_each(sources: Sequence[int], specs: Sequence[Spec]) -> list[Value]:
    return _recv_call(tuple(sources), tuple(specs), INTERNAL)([])
