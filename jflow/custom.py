"""JAX functions as ops."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Sequence
from types import MethodType
from typing import Any, overload

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jflow.capture.survey import Wrapper
from jflow.capture.traces import Traces
from jflow.core.foreign import Arguments, flatten, unflatten
from jflow.core.tensor import Tensor
from jflow.ops.arrays import cast, is_inexact, sum_to_shape

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class _Thread(threading.local):
    is_tracing = False


_thread = _Thread()


class CustomOp(Wrapper):
    """What `custom_op` makes of a function."""

    def __init__(self, function: Callable[..., Any], static_argnames: str | Iterable[str], x64: bool) -> None:
        if not callable(function):
            raise TypeError(f"custom_op takes a JAX function, not {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
        self._function, self._x64 = function, x64
        self._static = _places(
            function, [static_argnames] if isinstance(static_argnames, str) else static_argnames
        )
        self._use(function)

    def _use(self, function: Callable[..., Any]) -> None:
        self.__wrapped__, self._traces = function, Traces(function, self._name)

    def gradient(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        """Use `rule` as the derivative.

        Its parameters are the result's gradient, then any of `output` and the function's own, by name. It
        returns the gradient of the first argument, or a tuple for the first few, conjugated as in PyTorch.
        """
        self._use(_with_rule(self._function, rule))
        return rule

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _thread.is_tracing or _is_for_jax(args, kwargs):
            return self.__wrapped__(*args, **kwargs)
        return self._traces.apply(self._traced, Arguments(args, kwargs, self._static), x64=self._x64)

    def _traced(self, _: Any, /, *args: Any, **kwargs: Any) -> Any:
        _thread.is_tracing = True
        try:
            return self.__wrapped__(*args, **kwargs), {}
        finally:
            _thread.is_tracing = False

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str:
        """It is pickled by name, and not copied, like a function."""
        return getattr(self, "__qualname__", self._name)

    def __repr__(self) -> str:
        return f"<custom op {self._name}>"


@overload
def custom_op(
    function: Callable[..., Any], /, *, static_argnames: str | Iterable[str] = (), x64: bool = False
) -> CustomOp: ...
@overload
def custom_op(
    *, static_argnames: str | Iterable[str] = (), x64: bool = False
) -> Callable[[Callable[..., Any]], CustomOp]: ...
def custom_op(
    function: Any = None, /, *, static_argnames: str | Iterable[str] = (), x64: bool = False
) -> Any:
    """Make a JAX function an op on tensors, which is recorded, fused and differentiated like a built-in one.

    Python numbers are inputs of the program, unless the function needs their values or `static_argnames`
    names them. With `x64` it is always traced with JAX's 64-bit types on.
    """
    if function is None:
        return functools.partial(custom_op, static_argnames=static_argnames, x64=x64)
    return CustomOp(function, static_argnames, x64)


def _is_for_jax(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Given JAX's arrays and no tensor, an op is the plain function."""
    if args and isinstance(args[0], Tensor):
        return False
    leaves, _ = flatten((args, kwargs))
    return any(isinstance(x, jax.Array) for x in leaves) and not any(isinstance(x, Tensor) for x in leaves)


def _places(function: Callable[..., Any], names: Iterable[str]) -> set[int | str]:
    """The keywords and positions by which the parameters in `names` can be given."""
    places: set[int | str] = set(names)
    if places:
        parameters = inspect.signature(function).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        if not takes_any and (unknown := places.difference(parameters)):
            raise ValueError(
                f"static_argnames has {sorted(unknown)}, but the parameters are {list(parameters)}"
            )
        places |= {
            at
            for at, each in enumerate(parameters.values())
            if each.name in places and each.kind in _POSITIONAL
        }
    return places


def _with_rule(function: Callable[..., Any], rule: Callable[..., Any]) -> Callable[..., Any]:
    """`function` with `rule` as its `jax.custom_vjp`."""
    parameters = list(inspect.signature(function).parameters)
    reads = list(inspect.signature(rule).parameters)[1:]
    if unknown := set(reads).difference(parameters, ["output"]):
        raise TypeError(
            f"after the gradient, a rule takes any of {[*parameters, 'output']}, "
            f"but this one takes {sorted(unknown)}"
        )

    @functools.wraps(function, updated=())
    def differentiable(*args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        inputs, named = _split(dict(bound.arguments))
        owners = [name for name, argument in bound.arguments.items() for _ in _split(argument)[0]]
        shapes = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in inputs]
        as_result: Any = None

        @jax.custom_vjp
        def run(*arrays: Any) -> list[Any]:
            nonlocal as_result
            given = inspect.BoundArguments(bound.signature, named(arrays))
            outputs, as_result = _split(function(*given.args, **given.kwargs))
            return outputs

        def forward(*primals: Any) -> Any:
            arrays = [primal.value for primal in primals]
            outputs = run(*arrays)
            return outputs, (arrays, outputs, [() if primal.perturbed else None for primal in primals])

        def backward(saved: Any, cotangents: list[Any]) -> tuple[Any, ...]:
            arrays, outputs, needs = saved
            known = {"output": as_result(outputs)} | named(arrays)
            found = rule(as_result(map(_dense, cotangents, outputs)), **{name: known[name] for name in reads})
            is_several = type(found) is tuple or (
                type(found) is list and not isinstance(known[parameters[0]], list | tuple)
            )
            by_name = dict(zip(parameters, found if is_several else (found,)))
            grads = [grad for name in parameters for grad in _per_array(by_name.get(name), known[name], name)]
            return tuple(
                None if need is None else _fit(*each) for need, each in zip(needs, zip(grads, shapes, owners))
            )

        run.defvjp(forward, backward, symbolic_zeros=True)
        outputs = run(*inputs)
        return as_result(outputs)

    return differentiable


def _split(tree: Any) -> tuple[list[Any], Callable[[Iterable[Any]], Any]]:
    """The JAX arrays in `tree`, and what makes the same tree of others."""
    leaves, structure = flatten(tree)
    others = [jax.Array if isinstance(leaf, jax.Array) else leaf for leaf in leaves]

    def join(arrays: Iterable[Any]) -> Any:
        rest = iter(arrays)
        return unflatten(structure, [next(rest) if leaf is jax.Array else leaf for leaf in others])

    return [leaf for leaf in leaves if isinstance(leaf, jax.Array)], join


def _dense(cotangent: Any, output: Any) -> Any:
    is_zero = isinstance(cotangent, SymbolicZero) or not is_inexact(output.dtype)
    return jnp.zeros_like(output) if is_zero else cotangent.conj()


def _per_array(grad: Any, argument: Any, name: str) -> list[Any]:
    """The part of `grad` for each array in `argument`. A dict's are found by key, and None stands for all."""
    arrays, _ = _split(argument)
    if grad is None or not arrays or isinstance(argument, jax.Array):
        return [grad] * len(arrays)
    if isinstance(argument, dict):
        return [each for key, item in argument.items() for each in _per_array(grad.get(key), item, name)]
    if isinstance(argument, list | tuple):
        return [each for pair in zip(grad, argument, strict=True) for each in _per_array(*pair, name)]
    parts, _ = _split(grad)
    if len(parts) != len(arrays):
        raise TypeError(f"the rule gives {len(parts)} arrays for `{name}`, which has {len(arrays)}")
    return parts


def _fit(grad: Any, array: Any, name: str) -> Any:
    """Undo the broadcasting and promotion of an argument."""
    if grad is None:
        raise TypeError(f"the rule gives no gradient for `{name}`")
    whole = jnp.broadcast_to(grad, jnp.broadcast_shapes(jnp.shape(grad), array.shape))
    return cast(sum_to_shape(whole, array.shape).conj(), array.dtype)
