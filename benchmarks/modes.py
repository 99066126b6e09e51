"""The ways in which a compiled row's model is run: jflow's one, and its rivals in PyTorch."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

Function = Callable[..., Any]


class Mode:
    """Eager execution with every default. A subclass overrides the parts that it speeds up."""

    label = "PyTorch"

    def __init__(self, lib: ModuleType) -> None:
        self.lib = lib

    def lay_out(self, value: Any) -> Any:
        """A model or a tensor, in the memory format to use."""
        return value

    def optimizer(self, kind: Function, parameters: Any, **settings: float) -> Any:
        return kind(parameters, **settings)

    def module(self, network: Any) -> Function:
        """A model that ordinary code calls."""
        return network

    def loss(self, function: Function) -> Function:
        """The forward pass and the loss, inside a function that is given to `step`."""
        return function

    def step(self, function: Function) -> Function:
        """A whole training step."""
        return function


class OneflowCompile(Mode):
    label = "jflow"
    graph_file: str | None = None

    def __init__(self, lib: ModuleType) -> None:
        super().__init__(lib)
        warnings.simplefilter("error", importlib.import_module("jflow.compile").UncompiledWarning)

    def module(self, network: Any) -> Function:
        self.compiled = self.lib.oneflow_compile(network)
        if self.graph_file:
            self.compiled.load_graph(self.graph_file)
        return self.compiled

    def step(self, function: Function) -> Function:
        return self.lib.oneflow_compile(function)


class Tuned(Mode):
    """What somebody who wants speed from PyTorch turns on first."""

    def lay_out(self, value: Any) -> Any:
        if self.lib.is_tensor(value) and value.ndim != 4:
            return value
        return value.to(memory_format=self.lib.channels_last)

    def optimizer(self, kind: Function, parameters: Any, **settings: float) -> Any:
        return kind(parameters, fused=True, **settings)


class TorchCompile(Tuned):
    """Dynamo cannot trace `backward()`, but compiling the loss compiles its backward pass too."""

    label = "torch.compile"
    setting = "default"

    def module(self, network: Any) -> Function:
        return self.lib.compile(network, mode=self.setting, fullgraph=True, dynamic=False)

    loss = module


class ReduceOverhead(TorchCompile):
    label = "torch.compile reduce-overhead"
    setting = "reduce-overhead"


class CudaGraph(Tuned):
    """One graph for a whole step, or for a model that needs no gradients."""

    label = "PyTorch CUDA graph"

    def optimizer(self, kind: Function, parameters: Any, **settings: float) -> Any:
        optimizer = super().optimizer(kind, parameters, **settings)
        for group in optimizer.param_groups:
            group["capturable"] = True  # Adam refuses capture without it, and SGD takes no such argument.
        return optimizer

    def step(self, function: Function) -> Function:
        return Graphed(self.lib.cuda, function)

    module = step


class Graphed:
    """Runs `function` for its first calls, and then replays it. Every call has the effect of exactly one."""

    # cuDNN's search and the making of optimizer state must be over before the capture.
    EAGER_CALLS = 3

    def __init__(self, cuda: ModuleType, function: Function) -> None:
        self.cuda, self.function, self.calls = cuda, function, 0
        # Autograd and cuBLAS remember streams, so the first calls use the one that the capture will.
        self.stream, self.graph = cuda.Stream(), cuda.CUDAGraph()

    def __call__(self, *inputs: Any) -> Any:
        self.calls += 1
        if self.calls <= self.EAGER_CALLS:
            return self._run_on_stream(inputs)
        if self.calls == self.EAGER_CALLS + 1:
            self.inputs = [tensor.clone() for tensor in inputs]
            with self.cuda.graph(self.graph, stream=self.stream):  # A capture computes nothing.
                self.output = self.function(*self.inputs)
        for captured, tensor in zip(self.inputs, inputs, strict=True):
            captured.copy_(tensor)
        self.graph.replay()
        return self.output

    def _run_on_stream(self, inputs: tuple[Any, ...]) -> Any:
        self.cuda.synchronize()
        with self.cuda.stream(self.stream):
            output = self.function(*inputs)
        self.cuda.synchronize()
        return output


RIVALS = {
    "eager": Mode,
    "compile": TorchCompile,
    "reduce-overhead": ReduceOverhead,
    "cuda-graph": CudaGraph,
}
MODES = {"jflow": OneflowCompile, **RIVALS}


def label(mode: str, *, beside_jax: bool) -> str:
    """Every row's first rival goes by the name "eager", even where it is hand-written JAX."""
    return "JAX" if beside_jax and mode == "eager" else MODES[mode].label
