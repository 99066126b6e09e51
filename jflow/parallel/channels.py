"""The one-way channel between two ranks, on which each message is a `ppermute` or two.

First comes a packet of fixed size, which describes the message and holds it if it is small. So the two ranks
always run the same programs, whatever the receiver expects. Packets and CPU tensors travel between devices
that nothing else uses, where Gloo cannot confuse them with a collective.
"""

from __future__ import annotations

import queue
import struct
import threading
from collections import deque
from functools import cache, lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflow.core import dtypes
from jflow.engine import devices, guard, ranks
from jflow.engine.lifeline import in_background
from jflow.engine.values import Spec, Value
from jflow.engine.watchdog import Wait
from jflow.parallel.programs import AXIS, GroupProgram, as_bits, resident

PACKET = 2**12  # bytes
_PADDED = 2**17  # a shorter message is padded to a power of two, so that a new length compiles nothing
_FORECAST, _REPEATS = 2**23, 3  # bytes, and how often a size must repeat to be expected again
_HEAD = struct.Struct("<QqBBBx4x")  # label, dtype, whether it is on a GPU, and how many sizes follow
_BYTE = np.dtype(np.uint8)
_DTYPES = [each.numpy for each in dtypes.ALL]
_FORWARD, _BACK, _BOTH = ((0, 1),), ((1, 0),), ((0, 1), (1, 0))

# A GPU runs its launches in order, so two ranks must put the messages between them in the same order.
_turn = threading.Lock()


Label = tuple[int, int]  # a group's key, and a tag


class Message(NamedTuple):
    label: Label
    value: Value


@lru_cache(maxsize=256)
def gpu_program(pair: tuple[int, int], shape: tuple[int, ...], dtype: np.dtype) -> GroupProgram:
    def permute(array: Any) -> list[Any]:
        return [lax.ppermute(as_bits(array), AXIS, _FORWARD).view(dtype)]

    return GroupProgram(permute, [(shape, dtype)], "cuda", pair)


@lru_cache(maxsize=256)
def host_program(pair: tuple[int, int], sizes: tuple[int, ...], route: Any) -> GroupProgram:
    """It moves arrays of bytes between two hosts."""

    def permute(*arrays: Any) -> list[Any]:
        return [lax.ppermute(array, AXIS, route) for array in arrays]

    return GroupProgram(permute, [((size,), _BYTE) for size in sizes], "post", pair)


def _misalignment(array: Any) -> int:
    """JAX uses NumPy's memory without a copy only if this is 0."""
    return -array.__array_interface__["data"][0] % 64


def _aligned(size: int) -> Any:
    """Bytes that take no memory until they are written."""
    room = np.empty(size + 64, _BYTE)
    return room[_misalignment(room) :][:size]


_blank = lru_cache(maxsize=16)(_aligned)  # what a rank passes where it only receives


def _bytes_of(value: Value) -> Any:
    array = value.host if value.array is None else value.array
    return np.ascontiguousarray(array).ravel().view(_BYTE)


def _padded(size: int) -> int:
    return size if size >= _PADDED else 1 << (size - 1).bit_length()


def _filled(data: Any, size: int) -> Any:
    """`data` and zeros, as JAX takes them at once. A launch that waits for a copy joins a queue, and would
    block the other channels there."""
    if len(data) == size and not _misalignment(data):
        return data
    room = _aligned(size)
    room[: len(data)], room[len(data) :] = data, 0
    return room


@lru_cache(maxsize=256)
def _announcement(label: Label, spec: Spec) -> tuple[Any, int]:
    """A packet, and where in it the elements would start."""
    head = _HEAD.pack(*label, _DTYPES.index(spec.dtype), spec.device is not devices.CPU, len(spec.shape))
    head += struct.pack(f"<{len(spec.shape)}q", *spec.shape)
    return _filled(np.frombuffer(head, _BYTE), PACKET), len(head)


@lru_cache(maxsize=256)
def _announced(head: bytes) -> tuple[Label, Spec]:
    """The label, and what the message is to this rank."""
    key, tag, code, on_gpu, ndim = _HEAD.unpack_from(head)
    place = devices.device("cuda") if on_gpu else devices.CPU
    return (key, tag), Spec(struct.unpack_from(f"<{ndim}q", head, _HEAD.size), _DTYPES[code], place)


class Channel:
    """What the two ends have in common. They stay in step by seeing the same messages."""

    def __init__(self, src: int, dst: int) -> None:
        devices.device_of_rank("post", src)  # joins the job
        self.pair, self.name = (src, dst), f"{src} to {dst}"
        self.is_connected = False
        self.forecast: tuple[int, ...] = ()  # the size of what travels in one launch with the next packet
        self._sizes: deque[int] = deque(maxlen=_REPEATS)

    def _collect(self, *sizes: int, route: Any = _FORWARD) -> list[Any]:
        """Take part in a launch, and contribute nothing."""
        return list(map(np.asarray, host_program(self.pair, sizes, route).launch(*map(_blank, sizes))))

    def _connect(self, wait: Wait) -> None:
        host_program(self.pair, (PACKET,), _FORWARD)
        wait.meet()
        self._collect(PACKET)
        self.is_connected = True

    def _expect_more_of(self, size: int) -> None:
        """`size` is that of this message's body between hosts, or 0. A wrong forecast wastes as much."""
        self._sizes.append(size)
        self.forecast = (size,) if 0 < size <= _FORECAST and self._sizes.count(size) == _REPEATS else ()

    def _permute_on_gpus(self, array: Any) -> Any:
        """Both ranks launch it in their turn. The lower takes its turn first, so no cycle can form."""
        carrier = gpu_program(self.pair, array.shape, array.dtype)
        is_lower = ranks.identity().rank == min(self.pair)
        upwards = _FORWARD if self.pair[0] < self.pair[1] else _BACK
        if not is_lower:
            self._collect(PACKET, route=upwards)
        with _turn:
            if is_lower:
                self._collect(PACKET, route=upwards)
            self._collect(PACKET, route=_BOTH)
            (result,) = carrier(array)
        return result.block_until_ready()


class Outbox(Channel):
    """A send blocks until its receiver is there, so a thread makes it."""

    def __init__(self, src: int, dst: int) -> None:
        super().__init__(src, dst)
        self._queue: queue.SimpleQueue[tuple[Message, Wait]] = queue.SimpleQueue()
        self._ordering = threading.Lock()
        in_background(self._work)

    def put(self, message: Message, what: str) -> None:
        """Holding the value keeps its buffer from being donated."""
        value, spec = message.value, message.value.spec
        if value.array is None and spec.nbytes >= _PADDED and _misalignment(value.host):
            resident(value)  # aligned once, and not at every send
        with self._ordering:
            wait = Wait(what, self.pair, self.name)
            if spec.device is not devices.CPU:
                guard.unsent.add(wait)
            self._queue.put((message, wait))

    def _work(self) -> None:
        while True:
            self._deliver(*self._queue.get())

    def _deliver(self, message: Message, wait: Wait) -> None:
        with wait:
            if not self.is_connected:
                self._connect(wait)
            self._send(*message)
            guard.unsent.discard(wait)

    def _send(self, label: Label, value: Value) -> None:
        spec, size, bodies, array = value.spec, 0, [], None
        packet, start = _announcement(label, spec)
        if start + spec.nbytes <= PACKET:
            packet = _filled(packet[:start], PACKET)
            packet[start : start + spec.nbytes] = _bytes_of(value)
        elif spec.device is devices.CPU:
            bodies.append(_filled(_bytes_of(value), size := _padded(spec.nbytes)))
        else:
            array = (spec.device.put(value.host) if value.array is None else value.array).block_until_ready()
        self._transmit(packet, *(bodies.pop() if each == size else _blank(each) for each in self.forecast))
        if bodies:
            self._transmit(*bodies)
        self._expect_more_of(size)
        if array is not None:
            self._permute_on_gpus(array)

    def _transmit(self, *arrays: Any) -> None:
        host_program(self.pair, tuple(map(len, arrays)), _FORWARD).launch(*arrays)[0].block_until_ready()


class Inbox(Channel):
    def get(self) -> Message:
        """The next message. A tensor from the sender's GPU arrives on this rank's."""
        guard.finish("gpu")  # so its sender has launched them too, ahead of the message
        guard.finish("cpu")
        with Wait(f"recv from rank {self.pair[0]}", self.pair, self.name) as wait:
            if not self.is_connected:
                self._connect(wait)
            packet, *along = self._collect(PACKET, *self.forecast)
            start = _HEAD.size + 8 * _HEAD.unpack_from(packet)[-1]
            (label, spec), size, data = _announced(packet[:start].tobytes()), 0, None
            if start + spec.nbytes <= PACKET:
                data = packet[start : start + spec.nbytes].copy()
            elif spec.device is devices.CPU:
                size = _padded(spec.nbytes)
                data = (along if self.forecast == (size,) else self._collect(size))[0][: spec.nbytes]
            self._expect_more_of(size)
            if data is not None:
                return Message(label, Value.from_host(data.view(spec.dtype).reshape(spec.shape), spec.device))
            with jax.enable_x64(True):
                blank = jnp.zeros(spec.shape, spec.dtype, device=spec.device.jax).block_until_ready()
            return Message(label, Value.from_jax(self._permute_on_gpus(blank), spec.device))


outbox, inbox = cache(Outbox), cache(Inbox)
