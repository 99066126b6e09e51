"""One wiring compiles to different executables, by which of its values something can still reach."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jflow.engine.program import Program

# Bytes of needless outputs and missed donations that are cheaper to put up with than another compile.
TOLERATED_WASTE = 2**24
# Bytes. Donating a smaller input that no storage reuses saves little, and ties the executable to its death.
WORTH_DONATING = 2**20


class Variant:
    """Which slots of a program come back, which inputs are donated, and whether faults guard its writes."""

    sbps: dict[int, Any] = {}  # noqa: RUF012 - see `partitioning.Partitioned`
    has_run = False  # kept only across processes

    def __init__(
        self, program: Program, outputs: set[int], dead: set[int], guarded: bool, skipped: frozenset[int]
    ) -> None:
        self.program, self.guarded, self.skipped = program, guarded, skipped
        heirs, self.kept = self._follow_writes(outputs)
        self.needed = program.needed(outputs, self.kept, skipped)
        # JAX gives each donated input to the first free output of its shape, so both are listed in one order.
        pairs = {old: new for old, new in heirs.items() if old in dead}
        others = sorted(outputs.difference(pairs.values()))
        self.outputs = [*pairs.values(), *others]
        self.donated = [*pairs, *self._spare(dead.intersection(self.needed).difference(pairs), others)]
        self.inputs = [*self.donated, *sorted(self.needed.intersection(program.inputs) - {*self.donated})]
        self.taken = set(self.inputs)  # more than are needed: an overwritten input gives its buffer
        self.large_results = [slot for slot in others if program.specs[slot].nbytes >= WORTH_DONATING]
        self.executable: Any = None
        self.bytes_needed = 0
        self.loaded_from: bytes | None = None  # kept for a graph file
        self.text_digest: str | None = None

    def _follow_writes(self, outputs: set[int]) -> tuple[dict[int, int], set[int]]:
        """Each storage's last output, under its first value; and the writes that a fault must undo."""
        heirs, replaced = {}, self.program.replaced
        writes: set[int] = set()
        for slot in sorted(outputs.intersection(replaced)):
            *written, first = self.program.history(slot)
            writes.update(each for each in written if replaced[each] not in self.skipped)
            if first not in self.skipped:
                heirs[first] = slot
        return heirs, writes if self.guarded else set()

    def _spare(self, inputs: set[int], outputs: list[int]) -> list[int]:
        """The large ones of `inputs` whose buffer fits one of `outputs`."""
        specs = self.program.specs
        room = Counter(specs[slot] for slot in outputs)
        spare = []
        for slot in sorted(inputs):
            if specs[slot].nbytes >= WORTH_DONATING and room[specs[slot]]:
                room[specs[slot]] -= 1
                spare.append(slot)
        return spare

    def size(self, slots: set[int]) -> int:
        return sum(self.program.specs[slot].nbytes for slot in slots)

    def serves(self, wanted: Variant, dead: set[int]) -> bool:
        """Whether it can run in the place of `wanted`: safely, and with little waste."""
        outputs, donated = set(self.outputs), set(self.donated)
        return (
            self.guarded >= wanted.guarded
            and self.skipped == wanted.skipped
            and outputs.issuperset(wanted.outputs)
            and donated <= dead
            and self.size(outputs - {*wanted.outputs}) + self.size({*wanted.donated} - donated)
            < TOLERATED_WASTE
        )

    def lower(self) -> Any:
        """Its arguments are the inputs, the packed numbers and, if guarded, the fault so far."""
        program, count = self.program, len(self.inputs)

        def step(*arguments: Any) -> Sequence[Any]:
            arrays = dict(zip(self.inputs, map(self._unpacked, self.inputs, arguments)))
            fault = tuple(arguments[-1] if self.guarded else jnp.zeros(3, np.int64))
            numbers = program.unpack(arguments[count:])
            fault = program.evaluate(arrays, numbers, fault, self.needed, self.kept, self.skipped)
            outputs = [self._packed(slot, arrays[slot]) for slot in self.outputs]
            # Unguarded, it only tells when the launch has finished, and a scalar takes no kernel to fill.
            return *outputs, jnp.stack(fault) if self.guarded else np.int64(0)

        sharding = program.device.sharding
        shapes: list[Any] = [((len(places),), dtype) for dtype, places in program.packing.items()]
        shapes += [((3,), np.int64)] * self.guarded
        jitted = jax.jit(
            step,
            donate_argnums=range(len(self.donated)),
            keep_unused=True,
            out_shardings=(*map(self._output_sharding, self.outputs), sharding),
        )
        rest = [jax.ShapeDtypeStruct(*shape, sharding=sharding) for shape in shapes]
        return jitted.lower(*map(self._argument, self.inputs), *rest)

    def adopt(self, executable: Any) -> bool:
        """Whether it can use what it was compiled to. Otherwise it has changed, and is compiled again."""
        return True

    def _argument(self, slot: int) -> Any:
        spec = self.program.specs[slot]
        return jax.ShapeDtypeStruct(spec.shape, spec.dtype, sharding=spec.device.sharding)

    def _output_sharding(self, slot: int) -> Any:
        return self.program.device.sharding

    def _unpacked(self, slot: int, array: Any) -> Any:
        return array

    def _packed(self, slot: int, array: Any) -> Any:
        return array
