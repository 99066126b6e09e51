"""Random state: a seed and a count of draws. Each draw's key is an input of the program."""

from __future__ import annotations

import hashlib
import secrets
import struct

from jflow.engine.scope import lock, threads


class RandomState:
    def __init__(self, seed: int | None = None) -> None:
        self.reset(secrets.randbits(63) if seed is None else seed)

    def reset(self, seed: int, draws: int = 0) -> None:
        if not -(2**63) <= seed < 2**64:
            raise RuntimeError(f"a seed must fit in 64 bits, but it is {seed}")
        _note("seeds a generator")
        with lock:
            self.seed, self.draws = seed % 2**64, draws

    def to_bytes(self) -> bytes:
        _note("reads a generator's state")
        return self._packed()

    def _packed(self) -> bytes:
        return struct.pack("<QQ", self.seed, self.draws)

    def load_bytes(self, state: bytes) -> None:
        self.reset(*struct.unpack("<QQ", state))

    def next_key(self) -> tuple[int, int]:
        """Two signed 32-bit words, unrelated to those of any other seed or draw."""
        capture = threads.scope.capture
        return self._draw() if capture is None else capture.live(self, RandomState._draw)

    def _draw(self) -> tuple[int, int]:
        with lock:
            state = self._packed()
            self.draws += 1
        return struct.unpack("<ii", hashlib.blake2s(state, digest_size=8).digest())


def _note(deed: str) -> None:
    if (capture := threads.scope.capture) is not None:
        capture.refuse(deed)
