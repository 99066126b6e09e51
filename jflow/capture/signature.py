"""What a replay assumes of the tensors that it is given: everything but their elements."""

from __future__ import annotations

import math
from itertools import repeat
from operator import attrgetter, is_, is_not
from typing import Any

from jflow.core.storage import Storage
from jflow.core.tensor import Tensor
from jflow.engine.layouts import sbp_of

_storage, _layout, _edge, _grad = map(attrgetter, ("_storage", "_layout", "_edge", "_grad"))
_none = repeat(None)


def is_plain(tensor: Tensor) -> bool:
    """Whether it carries no Python state: attributes, or hooks as a leaf."""
    leaf = getattr(tensor, "_leaf", None)
    return not (tensor.__dict__ or (leaf is not None and (leaf.hooks or leaf.after)))


def is_part(tensor: Tensor) -> bool:
    layout = tensor._layout
    return layout is not None and math.prod(layout.shape) < tensor._storage.spec.size


def _form(storage: Storage) -> Any:
    return (storage.spec, sbp_of(storage.value)) if storage.spec.device.is_global else storage.spec


class Signature:
    """Of the tensors in the state. A call's arguments are described as coming after them."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = tensors
        self.positions = {id(tensor): at for at, tensor in enumerate(tensors)}
        self.firsts: dict[Any, int] = {}  # the first tensor with each storage, and with each edge
        self.views = [tensor for tensor in tensors if tensor._layout is not None]
        self.key = tuple([self._describe(tensor, at) for at, tensor in enumerate(tensors)])
        self.fields = self._read()
        self.is_stale = False

    def _describe(self, tensor: Tensor, at: int) -> tuple[Any, ...]:
        storage, edge, first = tensor._storage, tensor._history(), self.firsts.setdefault
        history = edge and (edge[0].is_leaf, first(edge, at))
        return type(tensor), _form(storage), tensor._layout, first(storage, at), history

    def _read(self) -> list[Any]:
        tensors = self.tensors
        return [*map(_edge, tensors), *map(_storage, tensors), *map(_layout, tensors)]

    def holds(self) -> bool:
        for view in self.views:
            view._history()
        return not self.is_stale and self._read() == self.fields

    def has_other_leaves(self) -> bool:
        """Whether a tensor has become a leaf, whose hooks are then state that nothing has looked at."""
        edges = zip(map(_edge, self.tensors), self.fields)
        return any(now is not None and now != before and now[0].is_leaf for now, before in edges)

    def replace(self, old: Tensor, new: Tensor) -> None:
        at = self.positions[id(new)] = self.positions.pop(id(old))
        self.tensors[at], self.is_stale = new, True

    def with_arguments(
        self, arguments: list[Tensor], *, sliding: bool
    ) -> tuple[list[Tensor], tuple[Any, ...]]:
        """All the tensors, and what is assumed of them beyond `key`.

        With `sliding`, where the arguments that are parts of one storage lie in it is left open.
        """
        known, firsts = self.firsts, {}  # type: ignore[var-annotated]
        tensors = self.tensors + arguments
        key: list[Any] = [bytes(map(is_not, map(_grad, tensors), _none))]
        for at, tensor in enumerate(arguments, len(self.tensors)):
            storage, layout = tensor._storage, tensor._layout
            edge = tensor._edge if layout is None else tensor._history()
            first = known[storage] if storage in known else firsts.setdefault(storage, at)
            place: Any = storage.spec
            if place.device.is_global:
                place = _form(storage)
            if sliding and storage not in known and is_part(anchor := tensors[first]):
                offset = anchor._geometry.offset
                if layout is not None and is_part(tensor):
                    place, layout = (
                        place if storage.spec.device.is_global else (place.dtype, place.device),
                        layout._replace(offset=layout.offset - offset),
                    )
                else:
                    place = place, offset
            twin = first != at and [*map(is_, tensors, repeat(tensor))].index(True) + 1
            history = edge and (
                edge[0].is_leaf,
                known[edge] if edge in known else firsts.setdefault(edge, at),
            )
            key += type(tensor), place, layout, first, twin, history
        return tensors, tuple(key)
