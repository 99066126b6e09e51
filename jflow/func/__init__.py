"""Transforms of jflow code, which compose with each other and with `backward()`."""

from jflow.func.batching import vmap
from jflow.func.derivatives import grad, grad_and_value, hessian, jacfwd, jacrev, jvp, vjp
from jflow.func.modules import functional_call, stack_module_state

__all__ = [
    "functional_call", "grad", "grad_and_value", "hessian", "jacfwd", "jacrev", "jvp", "stack_module_state",
    "vjp", "vmap",
]  # fmt: skip
