"""Running JAX code on tensors, as one recorded op."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jflow.core import dtypes, trees
from jflow.core.atoms import atom_key
from jflow.core.dispatch import notice_forward
from jflow.core.random import Generator, next_key
from jflow.core.tensor import Tensor, wrap
from jflow.engine import transfers
from jflow.engine.binding import binder
from jflow.engine.capture import Capture, outside
from jflow.engine.conditions import record_unless
from jflow.engine.devices import CPU, device
from jflow.engine.foreign import Flat, ForeignCall, Memo
from jflow.engine.scope import threads
from jflow.engine.tape import record_tracked
from jflow.engine.values import Numbers, Value

# It takes the state's arrays and then the arguments, and returns its result and new values by position.
Function = Callable[..., tuple[Any, Mapping[int, Any]]]
_ARRAYS = (jax.Array, np.ndarray)
_INT32 = range(-(2**31), 2**31)


class Given(NamedTuple):
    """Numbers that are inputs of the program whatever the function does, such as an optimizer's settings."""

    numbers: Any


def is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def storable(array: Any) -> Any:
    """`array` in a dtype that a tensor can have: a random key, or an unsigned integer, as signed bits."""
    array = jax.random.key_data(array) if is_key(array) else array
    is_unsigned = array.dtype.kind == "u" and array.dtype not in dtypes.BY_NUMPY
    return array.view(f"i{array.dtype.itemsize}") if is_unsigned else array


def restored(array: Any, dtype: Any) -> Any:
    """Undo `storable`, for an array that had `dtype`."""
    if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(array.view("uint32"), dtype=dtype)
    return array.view(dtype) if dtype.kind == "u" else array


def flatten(tree: Any) -> tuple[list[Any], Any]:
    """The leaves under jflow's containers and under JAX's, and their structure."""
    leaves: list[Any] = []
    shape = trees.flatten(tree, leaves)
    leaves, inner = jax.tree.flatten(leaves)
    return leaves, (shape, inner)


def unflatten(structure: Any, leaves: Any) -> Any:
    return trees.unflatten(structure[0], iter(structure[1].unflatten(leaves)))


class Arguments:
    """A call's arguments, sorted into tensors, numbers and the static rest.

    `kinds` has an entry for each leaf, and `objects` the static leaves that are more than plain values.
    A generator's key is zeros until `draw`, so code that makes no use of it draws nothing.
    """

    def __init__(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        static: Collection[int | str] = (),
        keys: Iterator[Any] | None = None,
    ) -> None:
        self.given, self.keys = (args, kwargs, static), keys
        self.undrawn: dict[int, Generator] = {}  # by the position of the key among the numbers
        self.tensors: list[Any] = []
        self.numbers: list[Any] = []
        self.groups: list[Any] = []  # for each number, those with which it is made static, or None for never
        self.objects: list[Any] = []
        self.statics: list[Any] = []
        self.layout: list[Any] = []
        named: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
        for name, argument in named:
            if isinstance(argument, Tensor):
                self.tensors.append(argument)
                self.layout.append((name, None, (Tensor,)))
            else:
                is_given = type(argument) is Given
                leaves, structure = flatten(argument.numbers if is_given else argument)
                kinds = [self._add(leaf, None if is_given else name, name in static) for leaf in leaves]
                self.layout.append((name, structure, tuple(kinds)))

    def _add(self, leaf: Any, name: int | str | None, is_static: bool) -> Any:
        if isinstance(leaf, Tensor):
            self.tensors.append(leaf)
            return Tensor
        if isinstance(leaf, Generator):
            if self.keys is None:
                self.undrawn[len(self.numbers)] = leaf
            words = (0, 0) if self.keys is None else next(self.keys)
            return Generator, *(self._add(word, None, False) for word in words)
        if isinstance(leaf, _ARRAYS):
            self.tensors.append(np.array(storable(leaf)))
            return np.ndarray, leaf.dtype
        leaf = leaf.item() if isinstance(leaf, np.generic) else leaf
        kind = type(leaf)
        if not is_static and (kind in (float, complex) or (kind is int and leaf in _INT32)):
            self.numbers.append(leaf)
            self.groups.append(None if name is None else (name, kind))
            return kind
        self.statics.append(leaf.numpy if isinstance(leaf, dtypes.dtype) else leaf)
        if (key := atom_key(leaf)) is None:
            self.objects.append(leaf)
        return None, key

    def draw(self, fixed: Collection[Any], is_read: Sequence[bool]) -> Arguments:
        """Fill in the keys that are read. Inside a transform they are tensors, so the arguments differ."""
        places = [at for at, group in enumerate(self.groups) if group not in fixed]
        read = set(compress(places, is_read))
        keys = [next_key(each) if read & {at, at + 1} else (0, 0) for at, each in self.undrawn.items()]
        if any(isinstance(key[0], Tensor) for key in keys):
            return Arguments(*self.given, iter(keys))
        for at, key in zip(self.undrawn, keys):
            self.numbers[at : at + 2] = key
        return self

    def inputs(self, fixed: Collection[Any]) -> list[Any]:
        """The numbers that are inputs of the program, when the groups in `fixed` are static."""
        return [number for number, group in zip(self.numbers, self.groups) if group not in fixed]

    def key_words(self, fixed: Collection[Any]) -> list[int]:
        """Where among `inputs` the generators' keys are."""
        places = [at for at, group in enumerate(self.groups) if group not in fixed]
        return [places.index(at) + word for at in self.undrawn for word in (0, 1)]

    def fixed_values(self, fixed: Collection[Any]) -> tuple[Any, ...]:
        return fixed, *(atom_key(n) for n, group in zip(self.numbers, self.groups) if group in fixed)

    def rebuilt(self, arrays: Iterator[Any], numbers: Iterator[Any]) -> tuple[list[Any], dict[str, Any]]:
        statics = iter(self.statics)

        def fill(kind: Any) -> Any:
            if type(kind) is not tuple:
                return next(arrays if kind is Tensor else numbers)
            if kind[0] is Generator:
                words = jnp.stack([jnp.asarray(fill(word), "int32") for word in kind[1:]])
                return jax.random.wrap_key_data(words.view("uint32"), impl="threefry2x32")
            return next(statics) if kind[0] is None else restored(next(arrays), kind[1])

        found = {
            name: next(arrays) if structure is None else unflatten(structure, map(fill, kinds))
            for name, structure, kinds in self.layout
        }
        return [found.pop(name) for name in list(found) if isinstance(name, int)], found


class KeyedCall(ForeignCall):
    keys: Sequence[int] = ()  # which of its numbers are the words of random keys


class _Traced(NamedTuple):
    fixed: frozenset[Any]  # the groups of numbers whose values it was traced with
    call: ForeignCall
    constants: list[Value]  # the call's last inputs


def apply_jax(
    name: str,
    function: Function,
    memo: Memo,
    arguments: Arguments,
    state: Sequence[Tensor],
    key: Hashable,
    inspected: Callable[[], Collection[type]],
    *,
    x64: bool = False,
    differentiable: bool = True,
) -> Any:
    """Record `function`, and update `state` in place. `key` stands for all else that its trace depends on.

    After a trace, `inspected` gives the kinds of number whose type the function may have tested.
    """
    placement, tensors = _on_one_device(name, state, arguments.tensors)
    tapes = differentiable and threads.grad_enabled
    edges = [tensor._history() for tensor in tensors] if tapes else []
    values = [tensor._read() for tensor in tensors]
    specs = tuple([value.spec for value in values])
    signature = key, tuple(arguments.layout), specs, binder.settings

    def trace(fixed: Collection[Any]) -> ForeignCall:
        flat, kinds = _flat(function, arguments, len(state), fixed), [*map(type, arguments.inputs(fixed))]
        call = KeyedCall(name, flat, placement, specs, kinds, binder.settings, x64)
        call.keys = arguments.key_words(fixed)
        return call

    traced = memo.get(signature)
    fixed = traced.fixed if traced else frozenset()
    if fixed:
        traced = memo.get((signature, arguments.fixed_values(fixed)))
    if traced is None:
        attempt = partial(_with_true_types, trace, arguments.groups, fixed, inspected)
        fixed, call = _explaining(name, specs, attempt)
        constants = [Value.from_host(np.array(each), placement) for each in call.large_constants]
        call.large_constants.clear()
        traced = memo.remember(signature, _Traced(fixed, call, constants))
        if fixed:
            memo.remember((signature, arguments.fixed_values(fixed)), traced)
    call = traced.call
    if arguments.undrawn and (drawn := arguments.draw(fixed, call.numbers_read)) is not arguments:
        options = {"x64": x64, "differentiable": differentiable}
        return apply_jax(name, function, memo, drawn, state, key, inspected, **options)
    for constant in traced.constants:
        # A capture takes in only those constants that are made while it lasts.
        values.append(Value.from_host(constant.host, placement) if threads.scope.capture else constant)
        edges.append(None)
    if any(edges) and any(call.differentiable):
        call.prepare_gradient(tuple(map(bool, edges)))
        if threads.scope.after_backward:
            notice_forward(edges)
    numbers = Numbers(arguments.inputs(fixed)) or None
    if call.updated and threads.skip is not None:
        outputs: list[Any] = [(value, None) for value in record_unless(threads.skip, call, values, numbers)]
    else:
        outputs = record_tracked(call, values, numbers, edges)
    for at, (value, _) in zip(call.updated, outputs[call.count :]):
        storage = tensors[at]._storage
        if storage.value is values[at]:
            storage.value = value if value.level is None else value.level.store(storage, value)
        else:
            storage.write(tensors[at]._layout, value)
    return call.structure([wrap(*output) for output in outputs[: call.count]])


def _on_one_device(name: str, state: Sequence[Tensor], given: list[Any]) -> tuple[device, list[Tensor]]:
    """As for any op, a 0-d tensor on the CPU may join those on a GPU. So may an array."""
    places = {each._storage.spec.device for each in (*state, *given) if isinstance(each, Tensor)}
    target = next((place for place in places if place is not CPU), CPU)
    tensors = [each if isinstance(each, Tensor) else wrap(transfers.upload(each, target)) for each in given]
    if len(places) > 1:
        tensors = [each.to(target) if each.is_cpu and not each.ndim else each for each in tensors]
        for tensor in (*state, *tensors):
            if tensor.device is not target:
                raise RuntimeError(
                    f"{name}: expected all tensors on one device, but got {target} and {tensor.device}; "
                    "move one with .to(device)"
                )
    return target, [*state, *tensors]


def _with_true_types(
    trace: Callable[[Any], ForeignCall], groups: list[Any], fixed: frozenset[Any], inspected: Any
) -> tuple[frozenset[Any], ForeignCall]:
    """A tracer is no `int` or `float`, so code that may ask gets the numbers themselves."""
    while True:
        fixed, call = _with_fewest_static(trace, groups, fixed)
        optional = {group for group in groups if group is not None} - fixed
        kinds = inspected() if optional else ()
        if not (tested := {group for group in optional if group[1] in kinds}):
            return fixed, call
        fixed |= tested


def _with_fewest_static(
    trace: Callable[[Any], ForeignCall], groups: list[Any], fixed: frozenset[Any]
) -> tuple[frozenset[Any], ForeignCall]:
    """Numbers are inputs of the program, except those whose values the function needs, such as an axis."""
    optional = [group for group in dict.fromkeys(groups) if group is not None and group not in fixed]
    try:
        return fixed, trace(fixed)
    except Exception:
        if not optional:
            raise
    fixed = fixed.union(optional)
    call = trace(fixed)
    for group in optional if len(optional) > 1 else ():
        try:
            fixed, call = fixed - {group}, trace(fixed - {group})
        except Exception:
            continue
    return fixed, call


def _explaining(name: str, specs: Sequence[Any], trace: Callable[[], Any]) -> Any:
    """What `trace` returns, provided that the function kept away from tensors."""
    with outside():
        capture = Capture()
        try:
            traced = trace()
        except Exception as error:
            shown = ", ".join(map(repr, specs[:6])) + ", ..." * (len(specs) > 6)
            hint = f" ({_ONLY_ARRAYS})" if "Tensor" in str(error) or "a tensor" in str(error) else ""
            raise RuntimeError(f"{name}({shown}) is not valid: {error}{hint}") from error
        finally:
            # A capture sees each op on a tensor, and objects to each read of one.
            uses_tensors = "tensor" in capture.refusal.deed if capture.refusal else bool(capture.log)
            capture.release(at_once=False)
    if uses_tensors:
        raise RuntimeError(f"{name} uses a tensor that is not among its arguments: {_ONLY_ARRAYS}")
    return traced


_ONLY_ARRAYS = "JAX code works on arrays, so pass each tensor that it needs as an argument"


def _flat(function: Function, arguments: Arguments, held: int, fixed: Collection[Any]) -> Flat:
    def flat(arrays: Sequence[Any], traced: Sequence[Any]) -> Any:
        rest = iter(traced)
        numbers = (
            n if group in fixed else next(rest) for n, group in zip(arguments.numbers, arguments.groups)
        )
        args, kwargs = arguments.rebuilt(iter(arrays[held:]), numbers)
        result, updates = function(arrays[:held], *args, **kwargs)
        leaves, structure = flatten(result)
        results = [leaf for leaf in leaves if isinstance(leaf, _ARRAYS)]
        if not (results or updates):
            raise TypeError(f"it must return at least one array, but it returns {result!r}")
        for array in results:
            dtypes.of(array.dtype)
        others = [Tensor if isinstance(leaf, _ARRAYS) else leaf for leaf in leaves]
        is_lone = isinstance(result, _ARRAYS)
        return results, _first if is_lone else partial(_results, structure, others), updates

    return flat


def _first(tensors: list[Tensor]) -> Tensor:
    return tensors[0]


def _results(structure: Any, leaves: list[Any], tensors: list[Tensor]) -> Any:
    rest = iter(tensors)
    return unflatten(structure, [next(rest) if leaf is Tensor else leaf for leaf in leaves])
