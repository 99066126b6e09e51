"""The one-way channel between two ranks, on which each message is a `ppermute` or two.

First comes a packet of fixed size, which describes the message and holds it if it is small. So the two ranks
always run the same programs, whatever the receiver expects. Packets and CPU tensors travel between devices
that nothing else uses, where Gloo cannot confuse them with a collective.
"""

from __future__ import annotations

import queue
import struct
import threading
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
_HEAD = struct.Struct("<qBBBx4x")  # tag, dtype, whether it is on a GPU, and how many sizes follow
_BYTE = np.dtype(np.uint8)
_DTYPES = [each.numpy for each in dtypes.ALL]
_FORWARD, _BACK, _BOTH = ((0, 1),), ((1, 0),), ((0, 1), (1, 0))

# A GPU runs its launches in order, so two ranks must put the messages between them in the same order.
_turn = threading.Lock()


class Message(NamedTuple):
    tag: int
    value: Value


@lru_cache(maxsize=256)
def program(pair: tuple[int, int], route: Any, shape: Any, dtype: np.dtype, type: str) -> GroupProgram:
    def permute(array: Any) -> tuple[Any]:
        return (lax.ppermute(as_bits(array), AXIS, route).view(dtype),)

    return GroupProgram(permute, [(shape, dtype)], type, pair)


def _aligned(size: int) -> Any:
    """Bytes that JAX can use without a copy. They take no memory until they are written."""
    room = np.empty(size + 64, _BYTE)
    return room[-room.__array_interface__["data"][0] % 64 :][:size]


def _bytes_of(value: Value) -> Any:
    array = value.host if value.array is None else value.array
    return np.ascontiguousarray(array).reshape(-1).view(_BYTE)


def _padded(size: int) -> int:
    return size if size >= _PADDED else 1 << (size - 1).bit_length()


class Channel:
    def __init__(self, src: int, dst: int) -> None:
        self.pair, self.name = (src, dst), f"{src} to {dst}"
        self.post = devices.device_of_rank("post", ranks.identity().rank)
        self.is_connected = False
        self._blank = lru_cache(maxsize=16)(self._new_blank)

    def _carrier(self, size: int, route: Any = _FORWARD) -> GroupProgram:
        return program(self.pair, route, (size,), _BYTE, "post")

    def _new_blank(self, size: int) -> Any:
        """What the receiving side passes in. Nothing reads it."""
        return self._carrier(size).spread(jax.device_put(_aligned(size), self.post).block_until_ready())

    def _connect(self, wait: Wait) -> None:
        carrier, blank = self._carrier(PACKET), self._blank(PACKET)
        wait.meet()
        carrier.launch(blank)[0].block_until_ready()
        self.is_connected = True

    def _permute_on_gpus(self, array: Any) -> Any:
        """Both ranks launch it in their turn. The lower takes its turn first, so no cycle can form."""
        carrier = program(self.pair, _FORWARD, array.shape, array.dtype, "cuda")
        blank, lower = self._blank(PACKET), min(self.pair)
        upwards = self._carrier(PACKET, _FORWARD if lower == self.pair[0] else _BACK)
        if ranks.identity().rank != lower:
            upwards.launch(blank)[0].block_until_ready()
        with _turn:
            if ranks.identity().rank == lower:
                upwards.launch(blank)[0].block_until_ready()
            self._carrier(PACKET, _BOTH).launch(blank)[0].block_until_ready()
            return carrier(array)[0]


class Outbox(Channel):
    """A send blocks until its receiver is there, so a thread makes it."""

    def __init__(self, src: int, dst: int) -> None:
        super().__init__(src, dst)
        self._queue: queue.SimpleQueue[tuple[Message, Wait]] = queue.SimpleQueue()
        self._ordering = threading.Lock()
        self._packet = _aligned(PACKET)
        in_background(self._work)

    def put(self, message: Message) -> None:
        """Holding the value keeps its buffer from being donated."""
        spec = message.value.spec
        if spec.nbytes >= _PADDED:  # NumPy's memory is not aligned, and would be copied at every send
            resident(message.value)
        with self._ordering:
            wait = Wait(f"send({spec}) to rank {self.pair[1]}", self.pair, self.name)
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
            result = self._send(*message)
            guard.unsent.discard(wait)
            if result is not None:
                result.block_until_ready()

    def _send(self, tag: int, value: Value) -> Any:
        spec, packet = value.spec, self._packet
        on_gpu, start = spec.device is not devices.CPU, _HEAD.size + 8 * len(spec.shape)
        head = _HEAD.pack(tag, _DTYPES.index(spec.dtype), on_gpu, len(spec.shape))
        packet.data[:start] = head + struct.pack(f"<{len(spec.shape)}q", *spec.shape)
        if start + spec.nbytes <= PACKET:
            packet[start : start + spec.nbytes] = _bytes_of(value)
            return self._transmit(packet)
        if on_gpu:
            array = resident(value).block_until_ready()
            self._transmit(packet)
            return self._permute_on_gpus(array)
        data = _bytes_of(value)
        if missing := _padded(len(data)) - len(data):
            data = np.concatenate([data, np.zeros(missing, _BYTE)])
        self._transmit(packet)
        return self._transmit(data)

    def _transmit(self, data: Any) -> None:
        # A launch whose input is not ready would join a queue, and block the other channels there.
        array = jax.device_put(data, self.post).block_until_ready()
        self._carrier(len(data))(array)[0].block_until_ready()


class Inbox(Channel):
    def get(self) -> Message:
        """The next message. A tensor from the sender's GPU arrives on this rank's."""
        guard.finish("gpu")  # so its sender has launched them too, ahead of the message
        guard.finish("cpu")
        with Wait(f"recv from rank {self.pair[0]}", self.pair, self.name) as wait:
            if not self.is_connected:
                self._connect(wait)
            packet = self._collect(PACKET)
            tag, code, on_gpu, ndim = _HEAD.unpack_from(packet.data)
            shape, start = struct.unpack_from(f"<{ndim}q", packet.data, _HEAD.size), _HEAD.size + 8 * ndim
            spec = Spec(shape, _DTYPES[code], devices.device("cuda") if on_gpu else devices.CPU)
            if start + spec.nbytes <= PACKET:
                data = packet[start : start + spec.nbytes].copy()
            elif on_gpu:
                with jax.enable_x64(True):
                    blank = jnp.zeros(shape, spec.dtype, device=spec.device.jax).block_until_ready()
                array = self._permute_on_gpus(blank).block_until_ready()
                return Message(tag, Value.from_jax(array, spec.device))
            else:
                data = self._collect(_padded(spec.nbytes))[: spec.nbytes]
        return Message(tag, Value.from_host(data.view(spec.dtype).reshape(shape), spec.device))

    def _collect(self, size: int) -> Any:
        return np.asarray(self._carrier(size).launch(self._blank(size))[0])


outbox, inbox = cache(Outbox), cache(Inbox)
