"""Programs on a placement. The sbp of their inputs is fixed, and XLA's partitioner does the rest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax import lax

from jflow.engine.forms import Form, form_of, sbps_for
from jflow.engine.placements import Sbps, placement, split
from jflow.engine.program import Program
from jflow.engine.variants import Variant


class Partitioned(Variant):
    """`known` is the sbp of the inputs, and of the results whose sbp was asked for."""

    def __init__(self, program: Program, *choices: Any, known: dict[int, Sbps]) -> None:
        super().__init__(program, *choices)
        assert isinstance(program.device, placement)
        self.placement = program.device
        self.sbps = self._pinned(known)  # and once it is built, every output's

    def _spare(self, inputs: set[int], outputs: list[int]) -> list[int]:
        return []  # whether a buffer fits an output depends on what XLA has yet to choose

    def _pinned(self, known: dict[int, Sbps]) -> dict[int, Sbps]:
        """The sbp of the inputs, and of the outputs that are not left to XLA. A storage keeps its own."""
        program, sbps = self.program, dict(known)
        specs = program.specs
        for slot in program.inputs:
            sbps.setdefault(slot, self.placement.everywhere)
        for call, inputs, _, outputs in program.steps:
            forms = [
                form_of(specs[slot].shape, self.placement, sbps[slot]) for slot in inputs if slot in sbps
            ]
            hidden = [form for form in forms if form.is_hidden and not form.stacked]
            for at, slot in enumerate(outputs):
                found = sbps.get(slot) or sbps.get(program.replaced.get(slot, -1))
                found = found or (call.sbps and call.sbps[at]) or _inherited(specs[slot].shape, hidden)
                if found:
                    sbps[slot] = found
        return {slot: sbps[slot] for slot in (*self.inputs, *self.outputs) if slot in sbps}

    def form(self, slot: int) -> Form:
        return form_of(self.program.specs[slot].shape, self.placement, self.sbps[slot])

    def size(self, slots: set[int]) -> int:
        return super().size(slots) // len(self.placement.members)

    def serves(self, wanted: Any, dead: set[int]) -> bool:
        if self.placement.spans_processes and _choices(self) != _choices(wanted):
            return False  # which variants exist differs from rank to rank
        is_alike = all(self.sbps.get(slot) == sbps for slot, sbps in wanted.sbps.items())
        return is_alike and self.known_inputs() == wanted.known_inputs() and super().serves(wanted, dead)

    def known_inputs(self) -> dict[int, Sbps]:
        return {slot: self.sbps[slot] for slot in self.inputs}

    def adopt(self, executable: Any) -> bool:
        """Read off what XLA chose. False if no sbp describes some of it: those are pinned for another try."""
        chosen = {
            slot: sbps_for(self.program.specs[slot].shape, self.placement, sharding)
            for slot, sharding in zip(self.outputs, executable.output_shardings)
            if slot not in self.sbps
        }
        self.sbps |= {slot: sbps or self.placement.everywhere for slot, sbps in chosen.items()}
        return all(chosen.values())

    def _argument(self, slot: int) -> Any:
        form = self.form(slot)
        return jax.ShapeDtypeStruct(form.shape, self.program.specs[slot].dtype, sharding=form.sharding)

    def _output_sharding(self, slot: int) -> Any:
        return self.form(slot).sharding if slot in self.sbps else None

    def _unpacked(self, slot: int, array: Any) -> Any:
        form = self.form(slot)
        if form.is_plain and not form.detour:
            return array
        return lax.with_sharding_constraint(form.unpack(array), form.detour or form.unpacked_sharding)

    def _packed(self, slot: int, array: Any) -> Any:
        if slot not in self.sbps:
            return array
        form = self.form(slot)
        return form.pack(lax.with_sharding_constraint(array, form.detour) if form.detour else array)


def variant_maker(program: Program, sbps: Sequence[Sbps | None]) -> Callable[..., Variant]:
    """The class of variants for `program`, whose slots have these sbp."""
    if not program.device.is_global:
        return Variant
    return partial(Partitioned, known={slot: each for slot, each in enumerate(sbps) if each})


def _choices(variant: Variant) -> tuple[Any, ...]:
    return variant.outputs, variant.donated, variant.guarded


def _inherited(shape: tuple[int, ...], forms: list[Form]) -> Sbps | None:
    """The splits of an input, for a result that has dimensions of the same sizes."""
    for form in forms:
        sizes = {dim: size for dim, size in enumerate(form.logical) if form.axes[dim]}
        if all(size in shape for size in sizes.values()):
            dims = {dim: dim if shape[dim : dim + 1] == (n,) else shape.index(n) for dim, n in sizes.items()}
            return tuple(each if each.dim is None else split(dims[each.dim]) for each in form.sbps)
    return None
