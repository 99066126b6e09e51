"""The tensors as a recorded function found them."""

from __future__ import annotations

from typing import Any, NamedTuple

from jflow.capture.invocation import Invocation, modes
from jflow.capture.signature import is_part, is_plain
from jflow.core.copying import clone
from jflow.core.layout import Layout
from jflow.core.storage import Storage
from jflow.core.tensor import Tensor, on_storage
from jflow.core.trees import parts
from jflow.engine.capture import Capture
from jflow.engine.scope import lock
from jflow.engine.tape import Edge
from jflow.engine.values import Value


class Fields(NamedTuple):
    storage: Storage
    layout: Layout | None
    edge: Edge | None
    grad: Tensor | None

    @staticmethod
    def of(tensor: Tensor) -> Fields:
        return Fields(tensor._storage, tensor._layout, tensor._history(), tensor._grad)


class Before:
    def __init__(self, invocation: Invocation) -> None:
        self.invocation = invocation
        given = invocation.tensors
        grads = [tensor._grad for tensor in given if tensor._grad is not None]
        self.fields = {id(tensor): Fields.of(tensor) for tensor in (*given, *grads)}
        self.grads = grads  # kept alive for their ids
        self.containers = [(each, parts(each)) for each in invocation.containers()]
        self.switches, self.hooks = modes(), self.read_hooks()
        self.random_states = invocation.snapshot.random_states()
        fixed = [t for at, t in enumerate(given) if at < invocation.first_argument or not is_part(t)]
        sliding = {tensor._storage for tensor in given} - {tensor._storage for tensor in fixed}
        self.sliding = sliding if invocation.sliding else set()
        self.values: dict[Storage, Value] = {}

    def read_hooks(self) -> list[Any]:
        """What a function may attach to its arguments."""
        arguments = self.invocation.tensors[self.invocation.first_argument :]
        edges = filter(None, (fields.edge for fields in self.fields.values()))
        counts = [len(node.hooks or ()) + len(node.observers or ()) for node, _ in edges]
        return [*map(is_plain, arguments), *counts]

    def start_capture(self) -> Capture:
        windows: dict[Storage, dict[Any, Value]] = {}
        taken: set[Value] = set()
        with lock:
            for storage in dict.fromkeys(fields.storage for fields in self.fields.values()):
                if storage in self.sliding or storage.is_shared():
                    windows[storage] = {}
                    continue
                if storage.read(None) in taken and storage.value.error is None:
                    # An input is known by its value, so two storages must not hold the same one.
                    storage.value = clone(on_storage(storage, None))._read()
                self.values[storage] = storage.value
                taken.add(storage.value)
            capture = Capture()
        capture.windows = windows
        return capture

    def restore(self) -> None:
        """Put every tensor back as it was."""
        for storage, value in self.values.items():
            storage.value, storage.memory = value, None
        for tensor in (*self.invocation.tensors, *self.grads):
            tensor._storage, tensor._layout, tensor._edge, tensor._grad = self.fields[id(tensor)]
