"""Keeping one rank's copy of a model in step with the others."""

from __future__ import annotations

import json
import weakref
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import count, zip_longest
from typing import Any

import numpy as np

from jflow.core.tensor import Leaf, Tensor, wrap
from jflow.core.trees import flatten
from jflow.engine import schedule, transfers, watchdog
from jflow.engine.backward import leading_to, listeners, passes
from jflow.engine.binding import binder
from jflow.engine.levels import stack
from jflow.engine.scope import threads
from jflow.engine.stages import Exchange
from jflow.engine.tape import Node
from jflow.engine.values import Spec, Value
from jflow.nn.modules.module import Module
from jflow.nn.utils.gradients import REPLICA, launch_apart
from jflow.parallel import collectives, messages
from jflow.parallel.buckets import buckets_for, fill
from jflow.parallel.groups import ProcessGroup, world

_orders = count()  # all ranks wrap their models in one order, but may reach them in any
# The results of forward passes outside `no_sync`, until gradients are averaged. They are kept apart from the
# replica, since a function that changes that at every call cannot be compiled.
_results: weakref.WeakKeyDictionary[Replica, weakref.WeakSet[Node]] = weakref.WeakKeyDictionary()


class Replica:
    """Every backward pass that reaches the module's parameters ends by averaging their gradients."""

    def __init__(
        self, module: Module, group: ProcessGroup, *, sends_buffers: bool, varies: bool, bucket_bytes: float
    ) -> None:
        self.module = weakref.ref(module)  # which holds this, and must die by reference counting
        self.group, self.sends_buffers, self.bucket_bytes = group, sends_buffers, bucket_bytes
        self.varies = varies  # which parameters no rank uses may change from step to step
        self.order, self.is_alone = next(_orders), group.size() == 1
        self.is_syncing = True
        self.is_owing = False  # a forward pass has trained since the buffers were sent
        self.has_unseen_results = False  # the latest forward pass belongs in `_results`, but was compiled
        self.patterns: dict[Any, tuple[bool, ...]] = {}  # see `_used_anywhere`

    def attached(self) -> Replica:
        """From now on it hears of backward passes."""
        if not self.is_alone:
            listeners[self.order] = self
            self._members()
        return self

    def settings(self) -> dict[str, Any]:
        """What makes another like it. With no group, that is the whole of whichever job loads it."""
        own = {name: vars(self)[name] for name in ("sends_buffers", "varies", "bucket_bytes")}
        is_whole = self.group.ranks == world().ranks and self.group.timeout is None
        return own | {"group": None if is_whole else self.group}

    def _members(self, *, takes_over: bool = True) -> tuple[list[Tensor], list[Tensor]]:
        """The parameters that are trained, and the buffers to send. Either may be replaced at any time."""
        parameters: dict[Any, None] = {}
        buffers: dict[Any, None] = {}
        modules, seen = [self.module()], {id(None)}
        for module in modules:
            if id(module) not in seen:
                seen.add(id(module))
                members = vars(module)
                for name in members["_parameter_names"]:
                    parameters[members[name]] = None
                for name in members["_buffer_names"] if self.sends_buffers else ():
                    buffers[members[name]] = None
                modules += map(members.__getitem__, members["_module_names"])
        parameters.pop(None, None)
        buffers.pop(None, None)
        for parameter in parameters:
            if not hasattr(parameter, "_leaf"):  # it is frozen, but may thaw
                parameter._leaf = Leaf(parameter)
            holder = parameter._leaf.after.get(REPLICA)
            if holder is not self and (takes_over or holder is None or holder.module() is None):
                parameter._leaf.after[REPLICA] = self
        return [each for each in parameters if each._edge], [
            each for each in buffers if each._storage.spec.size
        ]

    # Starting

    def start(self, *, parameters: bool, buffers: bool) -> None:
        """Check that all ranks have one model, and give them the first rank's `parameters` and `buffers`."""
        module: Any = self.module()
        weights = dict(module.named_parameters())
        others = dict(module.named_buffers()) if buffers else {}
        own = [
            f"{name}, a {'trained' if each.requires_grad else 'fixed'} {each._spec} on {each.device.type}"
            for name, each in (weights | others).items()
        ]
        messages.send_bytes(json.dumps(own).encode(), self.group.ranks, self.group)
        first, *rest = (json.loads(messages.recv_bytes(rank, self.group)) for rank in self.group.ranks)
        for rank, theirs in zip(self.group.ranks[1:], rest):
            for expected, found in zip_longest(first, theirs, fillvalue="nothing more"):
                if expected != found:
                    raise RuntimeError(
                        f"DistributedDataParallel needs the same model on every rank, but rank {rank} has "
                        f"{found} where rank {self.group.ranks[0]} has {expected}"
                    )
        self._broadcast([*(weights.values() if parameters else ()), *others.values()])

    def _broadcast(self, tensors: list[Tensor]) -> None:
        """Through the host, since compiling for a model's every shape would take longer."""
        specs = [each._spec for each in tensors]
        for bucket in fill(specs, range(len(specs)), self.bucket_bytes):
            flat = Value.from_host(
                np.concatenate([transfers.peek(tensors[at]._read()).ravel() for at in bucket])
            )
            (sent,) = collectives.broadcast([flat], self.group.ranks[0], self.group)
            ends = np.cumsum([specs[at].size for at in bucket])
            for at, part in zip(bucket, np.split(transfers.peek(sent), ends)):
                value = transfers.upload(part.reshape(specs[at].shape).copy(), specs[at].device)
                tensors[at]._storage.write(tensors[at]._layout, value)

    # A step

    def before_forward(self, training: bool) -> None:
        """A forward pass with gradients begins."""
        _, buffers = self._members()
        if training and self.is_syncing:
            if self.is_owing and buffers:  # no backward pass has sent what the last one changed
                self._share([], buffers)
            self.is_owing = True
        self.has_unseen_results = self.is_syncing and threads.scope.capture is not None

    def after_forward(self, result: Any) -> None:
        if self.is_syncing:
            leaves: list[Any] = []
            flatten(result, leaves)
            edges = [leaf._history() for leaf in leaves if isinstance(leaf, Tensor)]
            nodes = [edge[0] for edge in edges if edge and not edge[0].is_leaf]
            _results.setdefault(self, weakref.WeakSet()).update(nodes)

    def before_backward(self, roots: list[Node]) -> None:
        """A backward pass begins. It may reach parameters that the wrapper has never been called with."""
        if stack.levels:
            return
        self._members(takes_over=False)
        results = None if self.is_syncing else set(_results.get(self, ()))
        if results and not leading_to(results, roots).isdisjoint(roots):
            passes.notes.add(self)

    def __call__(self, parameter: Tensor) -> None:
        """The hook on each parameter."""
        passes.at_end(self.order, self._after_backward)

    def _after_backward(self) -> None:
        if self.is_syncing or self.has_unseen_results or self in passes.notes:
            self.is_owing = self.has_unseen_results = False
            _results.pop(self, None)
            self._share(*self._members())

    def _share(self, parameters: list[Tensor], buffers: list[Tensor]) -> None:
        by_device: dict[Any, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        for kind, tensors in enumerate([parameters, buffers]):
            for tensor in tensors:
                by_device[tensor._storage.spec.device][kind].append(tensor)
        for members in by_device.values():
            self._average(*members)

    def _average(self, parameters: list[Tensor], buffers: list[Tensor]) -> None:
        specs = (tuple([each._spec for each in tensors]) for tensors in (parameters, buffers))
        buckets = buckets_for(*specs, self.group, self.bucket_bytes)
        grads = [parameter._grad for parameter in parameters]
        packed = buckets.pack(
            [None if grad is None else grad._read() for grad in grads], [each._read() for each in buffers]
        )
        for grad in grads:
            if grad is not None and _is_whole(grad):  # so that the backward pass need not keep it
                grad._storage.value = _unaveraged(grad._storage.spec)
        means, copies, used = buckets.exchange(packed)
        for grad, mean in zip(grads, means):
            if grad is not None and _is_whole(grad):
                grad._storage.value = mean
            elif grad is not None:
                grad._storage.write(grad._layout, mean)
        for buffer, copy in zip(buffers, copies):
            buffer._storage.write(buffer._layout, copy)
        missing = tuple([at for at, grad in enumerate(grads) if grad is None])
        if missing:
            for at, is_used in zip(missing, self._used_anywhere(missing, used)):
                if is_used:
                    parameters[at]._grad = wrap(means[at])
        del used, means, copies
        launch_apart([*(each._grad for each in parameters if each._grad is not None), *buffers])

    def _used_anywhere(self, missing: tuple[int, ...], used: Value) -> tuple[bool, ...]:
        """Which of the `missing` gradients some other rank has.

        A replay cannot wait for that to decide what to run. It assumes the answer of the first recording.
        """
        key, may_assume = (used.spec.device, *missing), threads.scope.capture is not None and not self.varies
        if may_assume and key in self.patterns:
            _expectation(used.spec, missing, self.patterns[key])([used])
            return self.patterns[key]
        schedule.leave_capture(
            "asks the other ranks which parameters they used, as find_unused_parameters=True has it do; "
            "if that never changes, pass static_graph=True too"
        )
        pattern = _pattern(missing, used)
        if may_assume:
            self.patterns[key] = pattern
        return pattern

    def __reduce__(self) -> Any:
        """A copy of the module is no replica."""
        return type(None), ()


@lru_cache(maxsize=4096)
def _unaveraged(spec: Spec) -> Value:
    value = Value(spec)
    value.lose("the backward pass raised before the gradients were averaged")
    return value


def _is_whole(tensor: Tensor) -> bool:
    return tensor._layout is None and tensor._storage.value is not None


def _pattern(missing: Sequence[int], used: Value) -> tuple[bool, ...]:
    return tuple(transfers.peek(used)[list(missing)].tolist())


class _Expectation(Exchange):
    has_effects = True

    def __init__(self, spec: Spec, missing: tuple[int, ...], pattern: tuple[bool, ...]) -> None:
        super().__init__("check_unused_parameters", spec.device, [spec], (), binder.settings)
        self.missing, self.pattern, self.outputs = missing, pattern, ()

    def perform(self, values: list[Value]) -> list[Value]:
        if _pattern(self.missing, values[0]) != self.pattern:
            # The other ranks go on to take this step, so a caught exception would split the replicas.
            assert watchdog.watchdog is not None
            watchdog.watchdog.fail(
                "the set of parameters that no rank uses has changed, which a compiled step cannot follow. "
                "Give DistributedDataParallel find_unused_parameters=True, and not static_graph=True"
            )
        return []


_expectation = lru_cache(maxsize=256)(_Expectation)
