"""The level of `shard_map`: it takes every call, and records it for all the devices at once."""

from __future__ import annotations

from typing import Any, Self
from weakref import WeakKeyDictionary

from jflow.core.dispatch import apply
from jflow.core.nesting import TapedLevel
from jflow.core.storage import Storage
from jflow.core.tensor import Tensor, on_storage
from jflow.engine import launches, schedule, transfers
from jflow.engine.calls import Call
from jflow.engine.capture import outside
from jflow.engine.devices import device
from jflow.engine.levels import Lifted, is_per_device, stack, suspended
from jflow.engine.placements import placement
from jflow.engine.recording import record, replace
from jflow.engine.scope import lock, threads
from jflow.engine.values import Numbers, Spec, Value
from jflow.ops.arrays import is_inexact
from jflow.ops.random import derive_key
from jflow.parallel.mapped import Tiling, copy_call, differing_along, mapped_call
from jflow.parallel.mesh_comm import MeshComm
from jflow.parallel.redirection import redirection

# The copies of a value on other placements than its own. They go when it does.
_replicas: WeakKeyDictionary[Value, dict[placement, Value]] = WeakKeyDictionary()


class Piece(Lifted):
    """What each device has of `whole`. The device in its spec is only a label, which a move changes freely.

    If all have the same, it becomes an ordinary value when something first needs that. Until then it stays
    on the devices, from call to call.
    """

    level: Any
    is_alias = False  # `whole` is some other value's too

    def __init__(self, spec: Spec, level: EachDevice, whole: Value, tiling: Tiling) -> None:
        self.spec, self.level, self.whole, self.tiling = spec, level, whole, tiling
        self.graph = self.array = None

    def pinned(self) -> Value:
        """`whole`, which from now on knows its sbp with no need to ask XLA."""
        self.whole.sbp = self.whole.sbp or self.tiling.sbps
        return self.whole

    def check(self) -> None:
        if self.level is not None:
            if self.tiling.axes:
                raise RuntimeError(self.level.unreadable())
            self.whole.check()
            with lock, suspended(), outside():
                self._become_ordinary()
        Value.check(self)

    def _become_ordinary(self) -> None:
        plain = transfers.move(self.pinned(), self.spec.device)
        schedule.compute([plain])
        launches.wait_for(plain, only_checks=True)
        if self.spec.device is not self.tiling.placement:
            _replicas[self] = {self.tiling.placement: self.whole}
        del self.whole
        vars(self).update(vars(plain), level=None, born=-1)


class EachDevice(TapedLevel):
    """`divergent` says what becomes of a tensor from outside that the devices write different things to.

    Beyond the user's choices, "undo" takes back every write. Where the devices can reduce their gradients,
    no choice covers a parameter.
    """

    is_per_device = True

    def __init__(self, name: str, where: placement, divergent: str, *, communicates: bool = True) -> None:
        super().__init__()
        self.communicates = communicates  # `jflow.comm` means its devices, and not the ranks
        self.name, self.placement, self.divergent = name, where, divergent
        self.shared = differing_along(where, frozenset())
        self.comm = MeshComm(name, where)

    def __enter__(self) -> Self:
        if stack.levels:
            raise RuntimeError(
                f"{self.name} cannot run inside {stack.levels[-1].name}; put the transform inside the mapped "
                "function, or use a placement with two axes in place of two maps"
            )
        self._admitted: dict[Value, Piece] = {}
        self._written: WeakKeyDictionary[Storage, None] = WeakKeyDictionary()
        self._agreed: dict[Storage, Any] = {}  # what a storage from outside held before it diverged
        self._leaves: dict[Tensor, None] = {}
        redirection.target = self.comm if self.communicates else None
        return super().__enter__()

    def __exit__(self, *_: object) -> None:
        try:
            self._reconcile()
        finally:
            super().__exit__()
            redirection.target = None
        grads = [leaf._grad._storage for leaf in self._leaves if leaf._grad is not None]
        self._hand_back([*self._written, *grads])
        del self._admitted, self._written, self._agreed, self._leaves

    # Calls

    def piece(self, value: Any) -> Piece:
        """`value` on each device. One from outside is whole on all of them."""
        if value.level is self:
            return value
        found = self._admitted.get(value)
        if found is None:
            found = self._admitted[value] = self._admit(value)
        return found

    def _admit(self, value: Any) -> Piece:
        is_resident = isinstance(value, Piece) and value.level and value.tiling.placement is self.placement
        # A replay knows only ordinary values as its inputs.
        if is_resident and (value.tiling.axes or value.whole.capture or threads.scope.capture is None):
            return Piece(value.spec, self, value.whole, value.tiling)
        if value.capture is None:
            value.check()
        whole = value if value.spec.device is self.placement else self._replica(value)
        return Piece(value.spec, self, whole, self.shared)

    def _replica(self, value: Value) -> Value:
        where = self.placement
        copies = _replicas.setdefault(value, {}) if threads.scope.capture is None else {}
        if where not in copies or copies[where].error:
            with suspended():
                copies[where] = placement.network.move(value, where, where.everywhere)
        return copies[where]

    def record(
        self, call: Call, values: list[Any], numbers: Numbers | None, wanted: Tiling | None = None
    ) -> list[Any]:
        pieces = [value if value.level is self else self.piece(value) for value in values]
        mapped = mapped_call(call, self.placement, tuple([piece.tiling for piece in pieces]), wanted)
        levels, stack.levels = stack.levels, []  # `suspended`, without its cost
        try:
            wholes = record(mapped, [piece.whole for piece in pieces], numbers)
        finally:
            stack.levels = levels
        return [
            Piece(spec, self, whole, tiling)
            for spec, whole, tiling in zip(call.outputs, wholes, mapped.tilings)
        ]

    def copy(self, value: Value, wanted: Tiling | None = None) -> Piece:
        return self.record(copy_call(value.spec), [value], None, wanted)[0]

    def move(self, value: Value, target: device) -> Value:
        piece = self.piece(value)
        moved = Piece(Spec(value.spec.shape, value.spec.dtype, target), self, piece.whole, piece.tiling)
        moved.is_alias = True
        return moved

    def key(self, drawn: tuple[Any, Any]) -> tuple[Any, Any]:
        return apply(derive_key, (drawn, (self.comm.axis_index(), 0)))

    # Writes

    def admit_write(self, epoch: int) -> None:
        """`store` decides, by whether the devices agree."""

    def store(self, storage: Storage, value: Any) -> Value:
        if self.divergent == "undo" and storage.epoch < self.epoch:
            self._agreed.setdefault(storage, storage.value)
            return value
        if self._is_outer(storage) and value.tiling.axes:
            self._require_rule(storage)
            self._agreed[storage] = storage.value
        new = self.copy(value) if value.is_alias else value
        old = storage.value if new.tiling.axes else self._agreed.pop(storage, storage.value)
        if old.error is None and (before := self.piece(old)).whole.spec is new.whole.spec:
            with lock:
                replace(before.whole, new.whole)
        self._written[storage] = None
        return new

    def rebinds(self, tensor: Tensor, other: Tensor) -> None:
        if self not in stack.levels:
            return
        if self._is_outer(tensor._storage):
            if _differs(other._storage.value):
                raise RuntimeError(
                    f"setting .data would give each device its own version of a tensor from outside "
                    f"{self.name}; reduce the new one with jflow.comm.all_reduce first, or use copy_"
                )
            other._storage.epoch = tensor._storage.epoch
        self._written[other._storage] = None

    def _is_outer(self, storage: Storage) -> bool:
        return storage.epoch < self.epoch and not _differs(storage.value)

    def _require_rule(self, storage: Storage) -> None:
        spec = storage.spec
        if self.communicates and storage.is_trained():
            raise RuntimeError(
                f"this write would give each device its own version of a tensor from outside {self.name}, "
                f"a parameter of {spec}, which `divergent` does not cover. Reduce each gradient with "
                "jflow.comm.all_reduce before optimizer.step(), or else what is written"
            )
        if self.divergent == "error":
            raise self.unwritable()
        if self.divergent == "mean" and not is_inexact(spec.dtype):
            raise RuntimeError(
                f"the devices write different things to a tensor of {spec}, which has no mean; "
                "reduce them with jflow.comm.all_reduce first, or pass divergent='first'"
            )

    def accumulates(self, leaf: Tensor) -> None:
        """A gradient is each device's own, as it is each rank's."""
        self._leaves[leaf] = None
        if leaf._grad is not None:
            leaf._grad._storage.epoch = max(leaf._grad._storage.epoch, self.epoch)

    def _reconcile(self) -> None:
        for storage, before in list(self._agreed.items()):
            if self.divergent == "undo":
                storage.value = before
            elif self.divergent == "first":
                self.comm.broadcast(on_storage(storage, None), 0)
            else:
                self.comm.all_reduce(on_storage(storage, None), op="avg")

    def _hand_back(self, storages: list[Storage]) -> None:
        """Only eager code can leave a local tensor's elements on the devices."""
        for storage in storages:
            piece = storage.value
            if isinstance(piece, Piece) and piece.level is self and not piece.tiling.axes:
                if piece.spec.device is self.placement:
                    storage.value = piece.whole
                elif piece.spec.device.is_global or threads.scope.capture is not None:
                    storage.value = transfers.move(piece.pinned(), piece.spec.device)

    def confines(self, value: Value) -> bool:
        return _differs(value) or is_per_device()

    def unreadable(self) -> str:
        if is_per_device():
            return (
                f"this tensor has a value for each device of a {self.name}, so Python cannot read it or "
                "branch on it, and no shape can depend on it; use jflow.where, reduce it with "
                "jflow.comm.all_reduce, or return it"
            )
        return (
            f"this tensor was left by {self.name} with a value for each device of {self.placement}, so only "
            "a function mapped there can use it; return it, or reduce it inside with jflow.comm.all_reduce"
        )

    def unwritable(self) -> RuntimeError:
        return RuntimeError(
            f"this write would give each device its own version of a tensor from outside {self.name}. Reduce "
            "what is written with jflow.comm.all_reduce first, as gradients are before optimizer.step(), or "
            "pass divergent='mean' or divergent='first', as for a batch norm's running statistics"
        )


def _differs(value: Value | None) -> bool:
    return isinstance(value, Piece) and bool(value.tiling.axes)
