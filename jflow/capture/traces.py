"""The traces of somebody's JAX code, kept apart for each state of the Python values that it reads."""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from jflow.capture.inspection import numbers_told_apart
from jflow.capture.invocation import Snapshots
from jflow.capture.survey import Wrapper
from jflow.core.atoms import Identity
from jflow.core.foreign import Arguments, Function, apply_jax
from jflow.core.tensor import Tensor
from jflow.engine.foreign import Memo


class Traces(Wrapper):
    """`source` leads to the code, and to what it reads. A copy of its owner shares the traces."""

    def __init__(self, source: Any, name: str) -> None:
        self.__wrapped__, self._name = source, name
        self._snapshots, self._memos = Snapshots(source, name), Memo()
        self._snapshots.reach.is_thorough = True  # a rule runs later, when nothing watches what it calls

    def apply(
        self,
        function: Function,
        arguments: Arguments,
        state: Sequence[Tensor] = (),
        *,
        key: Hashable = None,
        reads: Sequence[Any] = (),
        **options: bool,
    ) -> Any:
        """`apply_jax`, for a `function` that depends on the source, `key`, and the objects in `reads`."""
        snapshots, objects = self._snapshots, [*arguments.objects, *reads]
        snapshot = snapshots.of(objects)
        if snapshot.plans is None:
            snapshot.plans = self._calls_for(snapshot.facts, Memo())
        memo, large = snapshot.plans

        def watched(*args: Any, **kwargs: Any) -> Any:
            with snapshots.reach.watching():
                result = function(*args, **kwargs)
            # Running it shows more of what it reads, which makes other facts of the same state.
            after = snapshots.of(objects)
            after.plans = self._calls_for(after.facts, memo)
            return result

        key = key, *[zlib.crc32(np.ascontiguousarray(array).view(np.uint8).data) for array in large]
        result = apply_jax(self._name, watched, memo, arguments, state, key, self._inspected, **options)
        snapshots.reach.pass_on()
        return result

    def _inspected(self) -> Collection[type]:
        return {kind for each in self._snapshots.reach.codes.values() for kind in numbers_told_apart(*each)}

    def _calls_for(self, facts: Sequence[tuple[str, Any]], new: Memo) -> tuple[Memo, list[np.ndarray]]:
        """The calls for this state of what the code reads, and the NumPy arrays too large for `facts`.

        The calls are kept for as long as somebody else keeps the state's arrays.
        """
        arrays = [_array_in(fact) for _, fact in facts]
        key = tuple(fact if each is None else (id(each), each.shape) for fact, each in zip(facts, arrays))
        known, forget = self._memos.get(key), self._memos.forget
        if known is None:
            watches = [weakref.ref(each, lambda _: forget(key)) for each in arrays if each is not None]
            known = self._memos.remember(key, (new, watches))
        return known[0], [each for each in arrays if isinstance(each, np.ndarray)]

    def __deepcopy__(self, memo: dict[Any, Any]) -> Traces:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Traces, (self.__wrapped__, self._name)


def _array_in(fact: Any) -> Any:
    """The array that a snapshot's fact names by its identity, if any."""
    named = fact[0] if type(fact) is tuple and fact else fact
    is_array = isinstance(named, Identity) and isinstance(named.target, jax.Array | np.ndarray)
    return named.target if is_array else None
