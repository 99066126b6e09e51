"""A call is a function with the signatures of its inputs fixed: what a node holds, and a key is made of."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jflow.engine import preloaded
from jflow.engine.devices import device
from jflow.engine.errors import OutOfMemoryError
from jflow.engine.values import Spec, Value
from jflow.ops.arrays import is_inexact
from jflow.ops.context import Settings, context

if TYPE_CHECKING:
    from jflow.engine.gradients import Derivative


class Call:
    """Calls are interned by whoever makes them, and compare by identity."""

    size = 1  # how many steps of a program it stands for
    sbps: Any = None  # on a placement: the sbp of each output, unless that is left to XLA

    def __init__(
        self,
        name: str,
        placement: device,
        inputs: Sequence[Spec],
        numbers: Sequence[type],
        settings: Settings,
    ) -> None:
        self.name = name
        self.device = placement
        self.inputs = tuple(inputs)
        self.numbers = tuple(numbers)
        self.settings = settings
        self.on_host = False  # NumPy may run it at once, when all its inputs are on the host
        self.joins_many = False  # it is quicker to fetch its inputs for NumPy than to compile for their count
        self.updated: list[int] = []  # the inputs whose new values are its last outputs
        self.checks = self.guards = False  # known once it is traced: see `ops.bounds`
        self.derivatives: dict[tuple[bool, ...], Derivative] = {}

    def __repr__(self) -> str:
        return f"{self.name}({self.describe_arguments()})"

    def describe_arguments(self) -> str:
        shown = ", ".join(map(repr, self.inputs[:6]))
        return shown if len(self.inputs) <= 6 else f"{shown} and {len(self.inputs) - 6} more"

    def compute(self, arrays: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
        raise NotImplementedError

    def saved(self, needs: Sequence[bool]) -> tuple[Sequence[int], bool]:
        """The inputs that the gradients of those in `needs` read, and whether they read the first output."""
        return range(len(self.inputs)), False

    def pull_back(self, arrays: list[Any], numbers: Any, output: Any, grads: list[Any], needs: Any) -> Any:
        """The gradients of the inputs in `needs`, conjugated as in PyTorch. A missing `grad` is None."""
        wanted = [position for position, need in enumerate(needs) if need]

        def forward(*chosen: Any) -> tuple[list[Any], Any]:
            replaced = dict(zip(wanted, chosen))
            outputs = self.compute([replaced.get(at, array) for at, array in enumerate(arrays)], numbers)
            return [output for output, grad in zip(outputs, grads) if grad is not None], context.fault

        _, pull, context.fault = jax.vjp(forward, *(arrays[at] for at in wanted), has_aux=True)
        return [grad.conj() for grad in pull([grad.conj() for grad in grads if grad is not None])]

    @cached_property
    def differentiable(self) -> tuple[bool, ...]:
        return tuple(is_inexact(spec.dtype) for spec in self.outputs)

    @cached_property
    def traced(self) -> Any:
        """`(fault, arrays, numbers) -> (fault, outputs)`, traced once however often programs use it."""

        def run(fault: Any, arrays: list[Any], numbers: list[Any]) -> tuple[Any, list[Any]]:
            context.settings, context.platform = self.settings, self.device.jax.platform
            context.fault, context.checks, context.guards = fault, False, False
            try:
                outputs = [jnp.asarray(output) for output in self.compute(arrays, numbers)]
                self.checks, self.guards = context.checks, context.guards
                # Giving the dtype drops weak typing, which a program's inputs never have.
                strong = [jax.lax.convert_element_type(output, output.dtype) for output in outputs]
                return context.fault if self.checks else None, strong
            finally:
                context.fault = None

        run.__name__ = self.name
        return jax.jit(run)

    @cached_property
    def outputs(self) -> tuple[Spec, ...]:
        self.device.jax  # noqa: B018 - a missing GPU is an error of its own, not the op's
        if (known := preloaded.recall(self)) is not None:
            return tuple(Spec(shape, dtype, self.device) for shape, dtype in known)
        fault = (jax.ShapeDtypeStruct((), np.int64),) * 3
        arrays = [jax.ShapeDtypeStruct(spec.shape, spec.dtype) for spec in self.inputs]
        with jax.enable_x64(True):
            try:
                _, outputs = self.traced.eval_shape(fault, arrays, [number() for number in self.numbers])
            except Exception as error:
                raise self.explained(error) from None
        return tuple(Spec(output.shape, output.dtype, self.device) for output in outputs)

    @np.errstate(all="ignore")
    def run_on_host(self, values: Sequence[Value], numbers: Sequence[Any]) -> list[Value]:
        context.settings, context.platform, context.namespace = self.settings, "cpu", np
        try:
            outputs = [np.asarray(output) for output in self.compute([v.host for v in values], numbers)]
        except MemoryError as error:
            raise OutOfMemoryError(f"{self.name}: out of memory on {self.device}: {error}") from None
        except Exception as error:
            raise self.explained(error) from None
        finally:
            context.namespace = jnp
        for value in values:
            if value.borrowed:
                outputs = [out.copy() if np.may_share_memory(out, value.host) else out for out in outputs]
        return [Value.from_host(output) for output in outputs]

    def explained(self, error: Exception) -> Exception:
        """`error` as the user should see it: with the op's name, and without JAX's frames."""
        if isinstance(error, RuntimeError | IndexError) and not type(error).__module__.startswith("jax"):
            return type(error)(f"{self.name}: {error}")
        return RuntimeError(f"{self!r} is not valid: {error}")
