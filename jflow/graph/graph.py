"""The base class of graphs."""

from __future__ import annotations

import io
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial, wraps
from itertools import chain
from textwrap import indent
from typing import Any

from jflow.amp import autocast
from jflow.capture.survey import Wrapper
from jflow.compile import CompiledFunction, Options
from jflow.core import factories, functions
from jflow.core.gradients import scaled_losses
from jflow.core.tensor import Tensor
from jflow.core.trees import flatten, map_leaves, unflatten
from jflow.engine import ranks as job
from jflow.engine import schedule
from jflow.engine.devices import device as Device
from jflow.graph import zero
from jflow.graph.config import GraphConfig
from jflow.graph.proxy import ProxyModule, Settings
from jflow.graph.state import flat_state, take_state
from jflow.nn import Module
from jflow.optim import Optimizer
from jflow.optim.lr_scheduler import ReduceLROnPlateau

_TRAIN_STEP, _SCALER = "System-Train-TrainStep", "System-Train-GradScaler"
_instances: Counter[str] = Counter()


@dataclass
class _Driver(Wrapper):
    """What changes between calls and is no input of the compiled step."""

    name: str
    compiled: CompiledFunction
    schedulers: list[Any] = field(default_factory=list)
    steps: int = 0
    has_run: bool = False
    is_split: bool = False  # by ZeRO


class Graph:
    """Subclass it, attach modules in `__init__`, and write `build`. With an optimizer, a call is a step."""

    def __init__(self, *, enable_get_runtime_state_dict: bool = False, debug_v_level: int = -1) -> None:
        """Every graph can give its runtime state dict."""
        kind = type(self).__name__
        name = f"{kind}_{_instances[kind]}"
        _instances[kind] += 1
        self._settings, self.config = Settings(), GraphConfig()
        self._optimizers: list[Optimizer] = []
        self._scaler: Any = None
        compiled = CompiledFunction(partial(self._run, self.build), True, Options(debug=debug_v_level))
        compiled.replayer.name = name
        self._driver = _Driver(name, compiled)

    def build(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the outputs. To train, call `backward()` on the loss too."""
        raise NotImplementedError(f"{type(self).__name__} does not define build()")

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor):
            raise AttributeError(f"a graph cannot hold the tensor {name!r} itself; put it in a module")
        if issubclass(type(value), Module):
            if "_settings" not in vars(self):
                raise AttributeError(
                    f"call super().__init__() in {type(self).__name__} before setting {name!r}"
                )
            value = ProxyModule(value, self._settings)
        super().__setattr__(name, value)

    @property
    def name(self) -> str:
        return self._driver.name

    @property
    def training(self) -> bool:
        """Whether it has an optimizer."""
        return bool(self._optimizers)

    @property
    def is_compiled(self) -> bool:
        return self._driver.has_run

    def add_optimizer(self, optim: Optimizer, *, lr_sch: Any = None, is_sparse: bool = False) -> None:
        """Have each call step `optim`, and then `lr_sch`. `is_sparse` is a hint."""
        if not isinstance(optim, Optimizer):
            raise TypeError(f"add_optimizer takes an optimizer, not {type(optim).__name__}")
        if optim in self._optimizers:
            raise ValueError("this optimizer has been added already, and would step twice")
        if lr_sch is not None:
            if isinstance(lr_sch, ReduceLROnPlateau):
                raise ValueError("ReduceLROnPlateau needs a metric, so step it yourself between calls")
            if lr_sch.optimizer is not optim:
                raise ValueError("lr_sch is the scheduler of another optimizer")
            self._driver.schedulers.append(lr_sch)
            self._driver.steps = max(self._driver.steps, lr_sch.last_step)
        self._optimizers.append(optim)

    def set_grad_scaler(self, grad_scaler: Any = None) -> None:
        """Scale the loss with an `amp.GradScaler` or `amp.StaticGradScaler`. Results are unscaled."""
        self._scaler = grad_scaler

    def debug(
        self, v_level: int = -1, *, ranks: Any = None, max_py_stack_depth: int = 2, **hints: Any
    ) -> None:
        """At 0, say when and why it records. At 1 and above, list the ops too."""
        logged = job.identity().rank in (ranks if isinstance(ranks, list) else [ranks or 0])
        self._driver.compiled.replayer.debug = v_level if logged else -1

    @staticmethod
    def with_dynamic_input_shape(*, size: int = 10, enable_shared: bool = True) -> Callable[[Any], Any]:
        """Decorates `__init__`, and sets how many shapes are kept. Any graph takes new shapes."""
        limit = Options.of({"size": size}).size

        def decorate(initialise: Callable[..., None]) -> Callable[..., None]:
            @wraps(initialise)
            def sized(self: Graph, *args: Any, **kwargs: Any) -> None:
                initialise(self, *args, **kwargs)
                self._driver.compiled.replayer.size = limit

            return sized

        return decorate

    # A call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        driver = self._driver
        if self.config.zero and not driver.is_split:
            self.config.zero.split_parameters(self._parameters())
            driver.is_split = True
        result = driver.compiled(*args, **kwargs)
        driver.has_run, driver.steps = True, driver.steps + self.training
        for scheduler in driver.schedulers:
            scheduler.step()
        return result

    def _parameters(self) -> list[Tensor]:
        return [each for optimizer in self._optimizers for each in optimizer._parameters()]

    def _splitting(self, what: int) -> AbstractContextManager[None]:
        return self.config.zero.splitting(what, self._parameters()) if self.config.zero else nullcontext()

    def _run(self, build: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        parameters = self._parameters()
        eager_grads = [parameter._grad for parameter in parameters]
        try:
            for parameter in parameters:
                parameter._grad = None
            parts = _split((args, kwargs), self.config.accumulation_steps)
            with self._splitting(zero.GRADIENTS):
                if len(parts) > 1 and self._settings.has_stages:
                    results = self._pipeline(build, parts)
                else:
                    results = [self._build(build, *part) for part in parts]
            if self.training:
                if all(parameter._grad is None for parameter in parameters):
                    raise RuntimeError(f"{self.name} has an optimizer, so build() must call loss.backward()")
                with self._splitting(zero.STATE):
                    self._step()
            return results[0] if len(results) == 1 else _join(results)
        finally:
            for parameter, grad in zip(parameters, eager_grads):
                parameter._grad = grad

    def _pipeline(self, build: Callable[..., Any], parts: list[Any]) -> list[Any]:
        """A device runs its programs in order, so stages overlap only if all forward passes come first."""
        results = []
        backwards: deque[Callable[[], None]] = deque()
        for part in parts:
            results.append(self._build(build, *part, postpone=backwards.append))
            schedule.run_pending()
        while backwards:
            backwards.popleft()()
            schedule.run_pending()
        return results

    def _build(self, build: Callable[..., Any], args: Any, kwargs: Any, *, postpone: Any = None) -> Any:
        with ExitStack() as stack:
            stack.enter_context(self._settings.applied())
            stack.enter_context(scaled_losses(self._scaled, postpone))
            for kind in ("cpu", "cuda") if self.config.amp_dtype else ():
                stack.enter_context(autocast(kind, self.config.amp_dtype))
            result = build(*args, **kwargs)
        return map_leaves(lambda leaf: leaf.detach() if isinstance(leaf, Tensor) else leaf, result)

    def _scaled(self, loss: Tensor) -> Tensor:
        if not self.training:
            raise RuntimeError(f"{self.name} calls backward(), so give it an optimizer with add_optimizer")
        parts = self.config.accumulation_steps
        loss = loss if parts == 1 else loss / parts
        return loss if self._scaler is None else self._scaler.scale(loss)

    def _step(self) -> None:
        scaler = self._scaler
        for optimizer in self._optimizers:
            if scaler is not None:
                scaler.unscale_(optimizer)
            optimizer.clip_grad()
            optimizer.step() if scaler is None else scaler.step(optimizer)
        if scaler is not None:
            scaler.update()

    # State

    def _modules(self) -> dict[str, Module]:
        return {name: each.to(Module) for name, each in vars(self).items() if isinstance(each, ProxyModule)}

    def _paths(self) -> dict[Tensor, str]:
        named = [module.named_parameters(name) for name, module in self._modules().items()]
        return {parameter: path for path, parameter in reversed(list(chain.from_iterable(named)))}

    def state_dict(self, destination: dict[str, Any] | None = None) -> dict[str, Any]:
        """Each module's state dict by its name and, under flat names, the state of training."""
        state = OrderedDict() if destination is None else destination
        state.update({name: module.state_dict() for name, module in self._modules().items()})
        for number, optimizer in enumerate(self._optimizers):
            state.update(flat_state(optimizer, number, self._paths()))
        if self.training:
            state[_TRAIN_STEP] = factories.tensor([self._driver.steps])
        if self._scaler is not None:
            state[_SCALER] = self._scaler.state_dict()
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Before the first call, take up where the graph that gave `state_dict` was."""
        driver, modules, flat = self._driver, self._modules(), dict(state_dict)
        if driver.has_run:
            raise RuntimeError("a graph can load a state dict only before its first call; make a new one")
        own = {name: flat.pop(name) for name in modules if name in flat}
        steps, scaler = int(flat.pop(_TRAIN_STEP, [driver.steps])[0]), flat.pop(_SCALER, None)
        states = [
            take_state(each, at, self._paths(), flat, steps) for at, each in enumerate(self._optimizers)
        ]
        unexpected = [name for name in flat if self.training or "-" not in name]
        if strict and (unexpected or own.keys() != modules.keys()):
            missing = sorted(modules.keys() - own.keys())
            raise RuntimeError(f"the state dict does not fit {self.name}: {missing=}, {unexpected=}")
        whole = Module()  # so that a bad entry in any module changes none
        for name, module in modules.items():
            whole.add_module(name, module)
        whole.load_state_dict({f"{n}.{key}": v for n, each in own.items() for key, v in each.items()}, strict)
        for optimizer, state in zip(self._optimizers, states):
            optimizer.load_state_dict(state)
        if scaler and self._scaler is not None:
            self._scaler.load_state_dict(scaler)
        driver.steps = steps
        for scheduler in driver.schedulers:
            for _ in range(steps - scheduler.last_step):
                scheduler.step()

    def runtime_state_dict(self, destination: Any = None, with_eager: bool = False) -> dict[str, Any]:
        """The machine code, as `save_graph` writes it. `with_eager` adds the state dict."""
        file = io.BytesIO()
        self._driver.compiled.save_graph(file)
        state = OrderedDict() if destination is None else destination
        state.update(graph_name=self.name, graph=file.getvalue())
        if with_eager:
            state["states"] = self.state_dict()
        return state

    def load_runtime_state_dict(self, state_dict: Mapping[str, Any], *, warmup_with_run: bool = True) -> None:
        """Take machine code from `runtime_state_dict`, which you must trust as you would a program."""
        file = io.BytesIO(state_dict["graph"])
        self._driver.compiled.load_graph(file, state_dict.get("device"), warmup_with_run)
        if "states" in state_dict:
            self.load_state_dict(state_dict["states"])

    @staticmethod
    def runtime_state_dict_to(state_dict: Mapping[str, Any], device: Device | str) -> dict[str, Any]:
        """The same, to be loaded on another card."""
        return {**state_dict, "device": str(Device(device))}

    def __repr__(self) -> str:
        lines = [f"({name}): {module!r}" for name, module in self._modules().items()]
        regions = self._driver.compiled.replayer.latest_regions
        lines += [f"(operator): {step.call!r}" for region in regions for step in region.program.steps]
        return "\n".join([f"{self.name}(", *(indent(line, "  ") for line in lines), ")"])


def _split(tree: Any, parts: int) -> list[Any]:
    """`tree` once for each part of its tensors' first dimension."""
    leaves: list[Any] = []
    shape = flatten(tree, leaves)
    for leaf in leaves:
        if isinstance(leaf, Tensor) and leaf.ndim and len(leaf) % parts:
            raise RuntimeError(f"a batch of {len(leaf)} cannot be cut into {parts} equal accumulation steps")
    is_cut = [parts > 1 and isinstance(leaf, Tensor) and leaf.ndim for leaf in leaves]
    columns = [_chunks(leaf, parts) if cut else [leaf] * parts for leaf, cut in zip(leaves, is_cut)]
    return [unflatten(shape, (column[at] for column in columns)) for at in range(parts)]


def _chunks(batch: Tensor, parts: int) -> list[Tensor]:
    """Each is spread over the devices as the batch is."""
    return [each.to_global(sbp=batch.sbp) if batch.is_global else each for each in batch.chunk(parts)]


def _join(trees: list[Any]) -> Any:
    rows: list[list[Any]] = [[] for _ in trees]
    shape, *_ = map(flatten, trees, rows)
    joined = [
        (functions.cat if each[0].ndim else functions.stack)(each) if isinstance(each[0], Tensor) else each[0]
        for each in zip(*rows)
    ]
    return unflatten(shape, iter(joined))
