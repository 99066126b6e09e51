"""`vmap`: each call on a batched value records that call over the whole batch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from functools import lru_cache, wraps
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp

from jflow.capture.invocation import Snapshots
from jflow.core import functions, trees
from jflow.core.dispatch import apply
from jflow.core.factories import arange
from jflow.core.mutation import assign
from jflow.core.nesting import TapedLevel, WalkTo, inlets, tracked
from jflow.core.tensor import Tensor, wrap
from jflow.engine import schedule, transfers
from jflow.engine.binding import Static, binder
from jflow.engine.calls import Call
from jflow.engine.devices import device
from jflow.engine.levels import Level, Lifted
from jflow.engine.recording import record
from jflow.engine.tape import Edge, Node, Tracked
from jflow.engine.values import Numbers, Spec, Value
from jflow.func.samples import Input, as_view
from jflow.ops import creation
from jflow.ops.context import context
from jflow.ops.random import derive_key


class BatchedCall(Call):
    """`call` for each of `size` samples. Its outputs, and its `mapped` inputs, have them in front."""

    def __init__(self, call: Call, mapped: tuple[bool, ...], size: int) -> None:
        inputs = [_stacked(spec, size) if flag else spec for spec, flag in zip(call.inputs, mapped)]
        super().__init__(call.name, call.device, inputs, call.numbers, call.settings)
        self.call, self.axes = call, [0 if flag else None for flag in mapped]

    def compute(self, arrays: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
        before = context.fault

        def sample(*arrays: Any) -> tuple[list[Any], Any]:
            return self.call.compute(arrays, numbers), context.fault

        outputs, faults = jax.vmap(sample, self.axes)(*arrays)
        context.fault = before
        if context.checks and len(faults[0]):
            first = jax.lax.argmax(faults[0] != 0, 0, jnp.int32)
            context.fault = tuple(part[first] for part in faults)
        return outputs


_batched_call = lru_cache(maxsize=8192)(BatchedCall)


def _stacked(spec: Spec, size: int) -> Spec:
    return Spec((size, *spec.shape), spec.dtype, spec.device)


class Batched(Lifted):
    """One sample of `whole`."""

    def __init__(self, spec: Spec, level: Level, whole: Value) -> None:
        super().__init__(spec, level)
        self.whole = whole


class Batch(TapedLevel):
    name = "vmap"

    def __init__(self, size: int, randomness: str, first_keys: list[Any]) -> None:
        super().__init__()
        self.size, self.randomness = size, randomness
        self.first_keys, self.draws = first_keys, 0
        self.writes = 0  # to the mapped arguments

    def sample(self, whole: Value) -> Value:
        spec = whole.spec
        return Batched(Spec(spec.shape[1:], spec.dtype, spec.device), self, whole.snapshot())

    def whole(self, value: Any) -> Value:
        if value.level is self:
            return value.whole
        template = value.spec, Static((self.size, *value.spec.shape), tuple)
        return record(binder.bind(creation.copy, template, value.spec.device), [value], None)[0]

    def admit(self, whole: Value, edge: Edge | None) -> Tracked:
        """One sample of a tensor from outside."""
        return self.sample(whole), edge and (Entrance(self, edge), 0)

    def gather(self, samples: Sequence[Tracked]) -> list[Tracked]:
        """The whole of each, for use outside."""
        roots = [edge for _, edge in samples]
        node = Exit(self, roots, found) if (found := inlets(roots, self._is_inside)) else None
        return [
            (self.whole(v), (node, at) if node and edge else None) for at, (v, edge) in enumerate(samples)
        ]

    def is_entrance(self, node: Node) -> bool:
        return isinstance(node, Entrance) and node.level is self

    def _is_inside(self, node: Node) -> bool:
        return not self.is_entrance(node) and self.has_taped(node)

    def record(self, call: Call, values: list[Any], numbers: Numbers | None) -> list[Value]:
        mapped = tuple([value.level is self for value in values])
        if call.updated and not all(map(mapped.__getitem__, call.updated)):
            raise self.unwritable()
        wholes = [value.whole if flag else value for value, flag in zip(values, mapped)]
        outputs = record(_batched_call(call, mapped, self.size), wholes, numbers)
        return [Batched(spec, self, whole) for spec, whole in zip(call.outputs, outputs)]

    def move(self, value: Any, target: device) -> Value:
        return self.sample(transfers.move(value.whole, target))

    def key(self, drawn: tuple[Any, Any]) -> tuple[Any, Any]:
        if self.randomness == "error":
            raise RuntimeError(
                "the function draws random numbers inside vmap; pass randomness='different' to give each "
                "sample its own, or randomness='same'"
            )
        if self.randomness == "different":
            first, second = apply(derive_key, (drawn, (arange(self.size), 0)))
            return wrap(self.sample(first._read())), wrap(self.sample(second._read()))
        self.draws += 1
        if self.draws > len(self.first_keys):
            self.first_keys.append(drawn)
        return self.first_keys[self.draws - 1]  # every chunk takes the keys of the first

    def unreadable(self) -> str:
        return (
            "a tensor has a value for each sample inside vmap, so Python cannot read it or branch on it, and "
            "no shape can depend on it; use jflow.where, or masked_fill in place of x[mask]"
        )

    def unwritable(self) -> RuntimeError:
        return RuntimeError(
            "vmap cannot write each sample's result into one tensor from outside; return the result, or map "
            "over that tensor too. For batch norm, use .eval() or track_running_stats=False"
        )


class Entrance(Node):
    """Where the history of a sample begins. Only an `Exit` carries gradients on from here."""

    def __init__(self, level: Batch, outer: Edge) -> None:
        super().__init__([outer])
        self.level = level

    def name(self) -> str:
        return "vmap_input_backward"

    def backward(self, grads: list[Tracked | None], create_graph: bool, retain: bool) -> Iterable[Any]:
        raise RuntimeError("backward() cannot be called inside vmap; use jflow.func.grad")


class Exit(Node):
    """All that was taped inside a vmap. A tensor that the samples share gets the sum of their gradients."""

    def __init__(self, level: Batch, roots: list[Edge | None], inlets: list[Edge]) -> None:
        super().__init__([e[0].edges[0] if level.is_entrance(e[0]) else e for e in inlets], len(roots))
        self.level, self.inlets = level, inlets
        self.roots: list[Edge | None] | None = roots

    def name(self) -> str:
        return "vmap_backward"

    def backward(self, grads: list[Tracked | None], create_graph: bool, retain: bool) -> Iterable[Any]:
        level, roots = self.level, self.roots
        if roots is None:
            raise self.released()
        walk = WalkTo(self.inlets, create_graph)
        with level:
            walk.run([(root, level.admit(*grad)) for root, grad in zip(roots, grads) if root and grad])
        self.roots = roots if retain else None
        found = dict(zip(walk.found, level.gather(list(walk.found.values()))))
        for inlet, grad in found.items():
            if not level.is_entrance(inlet[0]):
                total = wrap(*grad).sum(0)
                found[inlet] = total._read(), total._edge
        return map(found.get, self.inlets)


def _reachable(function: Callable[..., Any]) -> Iterator[Tensor]:
    """The tensors that it closes over. They are looked for only if somebody asks."""
    yield from Snapshots(function, "the function").of([]).survey.tensors


def vmap(
    func: Callable[..., Any],
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: str = "error",
    *,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """`func` for each slice of its arguments along `in_dims`, with the results stacked along `out_dims`.

    A dimension of None, like a keyword argument, is not mapped. `chunk_size` samples run at a time.
    """
    if randomness not in ("error", "different", "same"):
        raise ValueError(f"randomness must be 'error', 'different' or 'same', not {randomness!r}")
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"chunk_size must be None or above 0, not {chunk_size}")

    @wraps(func, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves: list[Any] = []
        shape = trees.flatten(args, leaves)
        axes = trees.spread(in_dims, shape, "in_dims")
        wholes = _in_front(leaves, axes)
        firsts: dict[Any, int] = {}  # a tensor that is mapped twice in one way is one sample
        twins = {at: firsts.setdefault((id(leaves[at]), axes[at] % leaves[at].ndim), at) for at in wholes}
        wholes = {at: wholes[at] for at in firsts.values()}
        size = len(next(iter(wholes.values())))
        first_keys: list[Any] = []

        def run(parts: dict[int, Tensor], count: int) -> tuple[Any, list[Any], list[Any]]:
            with Batch(count, randomness, first_keys) as level:
                inputs = {at: Input(part, level) for at, part in parts.items()}
                try:
                    given = [inputs[twins[at]].sample if at in twins else x for at, x in enumerate(leaves)]
                    results: list[Any] = []
                    found = trees.flatten(func(*trees.unflatten(shape, iter(given)), **kwargs), results)
                finally:
                    for each in inputs.values():
                        each.window.close()
                dims = trees.spread(out_dims, found, "out_dims")
                leaving = [r for r, dim in zip(results, dims) if _leaves_batched(r, dim, level)]
                bases: dict[Any, Tensor] = {each.window: each.part for each in inputs.values()}
                shared = _shared_storages(leaving, bases)
                changes = {}
                for at, each in inputs.items():
                    others = [parts.get(i, x) for i, x in enumerate(leaves) if twins.get(i) != at]
                    if change := each.taped_change(chain(others, kwargs.values(), _reachable(func))):
                        changes[each.part] = change
                samples = [*changes.values(), *shared.values(), *map(tracked, leaving)]
            gathered = (wrap(*each) for each in level.gather(samples))
            for part, new in zip(changes, gathered):
                assign(part, new.clone())
            bases.update(zip(shared, gathered))
            results = [
                r if dim is None else _whole(r, next(gathered), bases) for r, dim in zip(results, dims)
            ]
            return found, results, dims

        if chunk_size is None or size <= chunk_size:
            found, results, dims = run(wholes, size)
        else:
            chunks = []
            for start in range(0, size, chunk_size):
                parts = {at: whole[start : start + chunk_size] for at, whole in wholes.items()}
                found, results, dims = run(parts, min(chunk_size, size - start))
                chunks.append(results)
                schedule.run_pending()  # or XLA could hold every chunk's temporaries at once
            results = [
                parts[0] if dim is None else functions.cat(parts) for dim, *parts in zip(dims, *chunks)
            ]
        return trees.unflatten(found, (r.movedim(0, dim) if dim else r for r, dim in zip(results, dims)))

    return mapped


def _shared_storages(results: list[Tensor], known: Container[Any]) -> dict[Any, Tracked]:
    """The value and history of each storage that the function made, and that several `results` lie in."""
    counts = Counter(result._storage for result in results)
    found: dict[Any, Tracked] = {}
    for result in results:
        storage = result._storage
        if counts[storage] > 1 and storage not in known and result._level is not None:
            edge = tracked(result)[1] and result._relatives().edge
            if edge or storage not in found:
                found[storage] = storage.value, edge
    return found


def _whole(result: Tensor, stacked: Tensor, bases: dict[Any, Tensor]) -> Tensor:
    """A view of an argument, or of another result, is one outside too."""
    base = bases.get(result._storage)
    view = None if base is None else as_view(base, result._geometry, stacked._edge)
    return stacked if view is None else view


def _in_front(leaves: list[Any], dims: list[Any]) -> dict[int, Tensor]:
    """The leaves that are mapped, by position, with that dimension first."""
    wholes = {}
    for at, (leaf, dim) in enumerate(zip(leaves, dims)):
        if dim is None:
            continue
        if not isinstance(leaf, Tensor):
            raise ValueError(f"vmap cannot map over a {type(leaf).__name__}; give it None in in_dims")
        if type(dim) is not int or not -leaf.ndim <= dim < leaf.ndim:
            raise ValueError(f"in_dims has {dim!r} for a tensor of shape {tuple(leaf.shape)}")
        wholes[at] = leaf.movedim(dim, 0) if dim else leaf
    sizes = [len(whole) for whole in wholes.values()]
    if len(set(sizes)) != 1:
        raise ValueError(
            f"vmap needs tensors of one size along in_dims, and at least one, but got sizes {sizes}"
        )
    return wholes


def _leaves_batched(result: Any, dim: Any, level: Batch) -> bool:
    if dim is None and isinstance(result, Tensor) and result._level is level:
        raise ValueError("out_dims has None for a result that differs from sample to sample")
    if dim is not None and not isinstance(result, Tensor):
        raise ValueError(
            f"vmap can stack only tensors, not {type(result).__name__}; give it None in out_dims"
        )
    return dim is not None
