"""A row's samples under `flow.func` and `flow.functional`, against the same calls made plainly."""

from contextlib import suppress

import jax
import numpy as np
import torch
from torch.utils._pytree import tree_map

import jflow as flow
from jflow.engine.scope import threads
from tests.op_table.checks import is_inexact, run
from tests.op_table.exchange import assert_matches, map_tensors, tensors_in, to_flow


def calls_of(work, *args):
    """The calls that `work` records. They never run."""
    flow.synchronize()
    work(*args)
    return {call for graph in threads.scope.graphs for _, call, _ in graph.nodes}


def record(row, sample):
    sample = map_tensors(lambda x: x.clone().requires_grad_(row.order > 0 and is_inexact(x)), sample)
    for result in tensors_in(run(row, flow, to_flow(sample, "cuda"), min(row.order, 1))):
        result._read()  # a view records nothing until then


def lower_in_32_bits(calls):
    def each(arrays):
        return [c.traced((0, 0, 0), own, [number() for number in c.numbers]) for c, own in zip(calls, arrays)]

    narrowed = jax.dtypes.canonicalize_dtype
    shapes = [
        [jax.ShapeDtypeStruct(spec.shape, narrowed(spec.dtype)) for spec in call.inputs] for call in calls
    ]
    with jax.enable_x64(False):
        lowered = jax.jit(each).lower(shapes)
    for call, (_, outputs) in zip(calls, lowered.out_info):
        assert [(o.shape, o.dtype) for o in outputs] == [
            (s.shape, narrowed(s.dtype)) for s in call.outputs
        ], call


class Case:
    """A sample as a function of its float tensors, with float results."""

    def __init__(self, row, sample):
        self.row, self.sample = row, sample
        self.floats = [each for each in tensors_in(sample) if is_inexact(each)]

    def __call__(self, library, *floats):
        given = iter(floats)
        sample = self.sample if library is torch else to_flow(self.sample, "cuda")
        args, kwargs = tree_map(
            lambda x: next(given).clone() if tensors_in(x) and is_inexact(x) else x, sample
        )
        results = tensors_in(self.row.function(library, *args, **kwargs))
        return tuple(result for result in results if is_inexact(result))

    def in_flow(self, *floats):
        return self(flow, *floats)

    def directions(self):
        return tuple(torch.randn_like(each) for each in self.floats)

    def tangents(self, directions):
        """PyTorch's, by way of its gradients, since not all of its ops have a forward mode."""
        function = lambda *floats: self(torch, *floats)  # noqa: E731
        return torch.autograd.functional.jvp(function, tuple(self.floats), directions)

    def assert_close(self, actual, expected):
        assert_matches(actual, expected, self.row.slack * 1e-4, finite_only=True)


def cases(row):
    """A few samples of `row`, for which PyTorch has the derivatives."""
    samples = row.samples(torch.float32, 1)
    for sample in samples[:: max(len(samples) // 2, 1)]:
        case = Case(row, sample)
        with suppress(RuntimeError):
            if case.floats and case(torch, *case.floats) and case.tangents(case.directions()):
                yield case


def check_vmap_of_jvp(case):
    pair = case.directions(), case.directions()
    expected = [case.tangents(directions) for directions in pair]
    primals = tuple(to_flow(torch.stack([each, each]), "cuda") for each in case.floats)
    tangents = tuple(to_flow(torch.stack(both), "cuda") for both in zip(*pair))
    found = flow.func.vmap(lambda *given: flow.func.jvp(case.in_flow, *given))(primals, tangents)
    case.assert_close(found, tree_map(lambda *both: torch.stack(both), *expected))


def check_jax_derivatives(case):
    module = flow.nn.Module()
    module.forward = case.in_flow
    module.anchor = flow.nn.Parameter(flow.zeros((), device="cuda"))
    apply, state = flow.functional(module)
    directions = case.directions()
    values, tangents = case.tangents(directions)
    weights = tuple(map(torch.randn_like, values))
    _, grads = torch.autograd.functional.vjp(
        lambda *floats: case(torch, *floats), tuple(case.floats), weights
    )

    @jax.jit
    def derivatives(floats, directions, weights):
        function = lambda *floats: apply(state, *floats)[0]  # noqa: E731
        conjugated = jax.vjp(function, *floats)[1](tuple(weight.conj() for weight in weights))
        return *jax.jvp(function, floats, directions), [grad.conj() for grad in conjugated]

    found = derivatives(*map_tensors(np.asarray, (tuple(case.floats), directions, weights)))
    expected = map_tensors(lambda x: x.float() if x.dtype == torch.float64 else x, (values, tangents, grads))
    case.assert_close(jax.tree.map(flow.from_jax, found), expected)
