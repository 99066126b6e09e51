"""`oneflow_compile`: taking Python out of a step."""

from __future__ import annotations

import io
import os
import sys
import weakref
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields
from functools import cache, partial, update_wrapper
from inspect import signature
from pathlib import Path
from types import MethodType
from typing import Any, cast

from jflow.capture.graph_file import Archive, GraphFileError
from jflow.capture.invocation import Snapshots
from jflow.capture.replayer import Replayer, UncompiledWarning
from jflow.capture.survey import Wrapper
from jflow.engine import disk_cache
from jflow.engine.devices import device as Device
from jflow.engine.report import totals
from jflow.nn import Module, Parameter
from jflow.nn.modules.module import sharing_attributes

__all__ = ["CompiledFunction", "CompiledModule", "GraphFileError", "UncompiledWarning", "oneflow_compile"]

File = str | os.PathLike[str] | io.IOBase


@dataclass(frozen=True)
class Options:
    size: int = 9
    dynamic: bool = True
    debug: int = -1
    graph_file: str | os.PathLike[str] | None = None
    graph_file_device: Device | str | None = None

    @staticmethod
    def of(given: Mapping[str, Any] | None) -> Options:
        given, known = dict(given or {}), [field.name for field in fields(Options)]
        if unknown := given.keys() - known:
            raise ValueError(f"unknown options {sorted(unknown)}; oneflow_compile takes {known}")
        if isinstance(given.get("debug"), bool):
            given["debug"] -= 1
        options = Options(**given)
        if not isinstance(options.size, int) or options.size < 1:
            raise ValueError(f"size is how many signatures to keep, at least 1, but it is {options.size!r}")
        if options.graph_file_device is not None and options.graph_file is None:
            raise ValueError("graph_file_device says where to load graph_file, so give that option too")
        return options


class CompiledFunction(Wrapper):
    """Call it as you would the function."""

    def __init__(self, function: Callable[..., Any], use_graph: bool, options: Options) -> None:
        update_wrapper(self, function, updated=())
        self.use_graph, self.options = use_graph, options
        name = getattr(function, "__qualname__", type(function).__name__).rpartition("<locals>.")[2]
        self.replayer = Replayer(
            function, name, size=options.size, dynamic=options.dynamic, debug=options.debug
        )
        self._archive = Archive()
        self._programs_filed: int | None = (
            None  # how many the engine had built, when `graph_file` was written
        )
        weakref.finalize(self, self._archive.withdraw)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self.use_graph:
            return self.__wrapped__(*args, **kwargs)
        if self.options.graph_file is None:
            return self.replayer(args, kwargs)
        return self._call_with_file(Path(self.options.graph_file), args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        """A copy starts with no recordings. A decorated function goes by its name, as any function does."""
        found: Any = sys.modules.get(self.__module__)
        for name in getattr(self, "__qualname__", "?").split("."):
            found = getattr(found, name, None)
        return self.__qualname__ if found is self else (self._again(), (self.__wrapped__,))

    def _again(self) -> Callable[[Any], Any]:
        return partial(oneflow_compile, use_graph=self.use_graph, options=asdict(self.options))

    def _call_with_file(self, path: Path, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._programs_filed is None:
            if path.exists():
                self.load_graph(path, self.options.graph_file_device)
            elif not path.parent.is_dir():
                raise FileNotFoundError(
                    f"graph_file is to be written in {path.parent}, which is not a folder"
                )
            self._programs_filed = -1
        result = self.replayer(args, kwargs)
        if self._programs_filed != (built := totals.compiled + totals.loaded):
            self._programs_filed = built
            if self._archive.collect(self.replayer.programs()):
                self.save_graph(path)
        return result

    def _model(self) -> tuple[dict[str, str], set[str]]:
        """The modules and parameters that the function reaches, and the devices of those."""
        replayer = self.replayer  # recordings widen what it looks at, and a fresh process has had none
        snapshots = (
            Snapshots(self.__wrapped__, replayer.snapshots.name)
            if replayer.recordings
            else replayer.snapshots
        )
        survey = snapshots.of([]).survey
        model = {
            path.removeprefix(snapshots.name).lstrip(".") or "the module": what
            for path, what in survey.model.items()
        }
        local = [each for each in survey.tensors if isinstance(each, Parameter) and each.is_local]
        return model, {str(parameter.device) for parameter in local}

    def save_graph(self, path: File) -> None:
        """Write the machine code for every signature that is cached, for `load_graph` in another process."""
        self._archive.collect(programs := self.replayer.programs())
        if not (self._archive.programs or any(each.program.device.is_global for each in programs)):
            raise RuntimeError(
                f"{self.replayer.name} has no graph to save: call it first, "
                "and finish the step if it is trained"
            )
        data = self._archive.to_bytes(self._model()[0])
        path.write(data) if isinstance(path, io.IOBase) else disk_cache.write_atomically(Path(path), data)

    def load_graph(self, path: File, device: Device | str | None = None, run_warmup: bool = True) -> None:
        """Take the machine code in a file from `save_graph`, which you must trust as you would a program.

        `device` accepts a file made on another card of the same kind. Without `run_warmup`, each program is
        loaded onto the device only when it is first needed.
        """
        model, devices = self._model()
        if device is not None and devices - {"cpu:0"} not in ({str(Device(device))} - {"cpu:0"}, set()):
            raise GraphFileError(
                f"the graph is to run on {Device(device)}, but the model is on {min(devices)}"
            )
        wanted = devices if device is None else {str(Device(device))}
        self._archive.load(path, model, wanted, at_once=run_warmup, moved=device is not None)

    warmup_with_load = load_graph


class CompiledModule:
    """Mixed into a module's class. The compiled module and the original have one `__dict__`."""

    __slots__ = ()
    _compiled: CompiledFunction
    _original: Module
    _patch: Any  # the `forward` that the instance itself had when it was compiled

    def __init_subclass__(cls) -> None:
        """The user's own, which may register models, must not hear of the generated class."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.__bases__[1](*args, **kwargs)

    @property
    def forward(self) -> Callable[..., Any]:
        patch = self.__dict__.get("forward")
        return self._compiled if patch is self._patch else patch or self._original.forward

    @forward.setter
    def forward(self, patch: Callable[..., Any]) -> None:
        self.__dict__["forward"] = patch

    def __reduce_ex__(self, protocol: object) -> Any:
        return self._compiled._again(), (self._original,)

    def save_graph(self, path: File) -> None:
        """See `CompiledFunction.save_graph`."""
        self._compiled.save_graph(path)

    def load_graph(self, path: File, device: Device | str | None = None, run_warmup: bool = True) -> None:
        """See `CompiledFunction.load_graph`."""
        self._compiled.load_graph(path, device, run_warmup)

    warmup_with_load = load_graph


@cache
def _compiled_class(cls: Any) -> Any:
    members = {"__slots__": ("_compiled", "_original", "_patch"), "__module__": cls.__module__}
    return type(cls)(cls.__name__, (CompiledModule, cls), members | {"__qualname__": cls.__qualname__})


def _forward_of(module: Module) -> Callable[..., Any]:
    """It follows a change of the module's class, or of that class's method."""

    def forward(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        return type(self).forward(self, *args, **kwargs)

    forward.__qualname__ = f"{type(module).__name__}.forward"
    forward.__signature__ = signature(type(module).forward)  # type: ignore[attr-defined]
    return MethodType(forward, module)


def _compile_module(module: Module, use_graph: bool, options: Options) -> Any:
    module = module._original if isinstance(module, CompiledModule) else module
    function = CompiledFunction(vars(module).get("forward") or _forward_of(module), use_graph, options)
    own = {"_compiled": function, "_original": module, "_patch": vars(module).get("forward")}
    return sharing_attributes(module, _compiled_class(cast(Any, type(module))), own)


def oneflow_compile(
    target: Any = None, *, use_graph: bool = True, options: Mapping[str, Any] | None = None
) -> Any:
    """A module or function that does the same, but runs its Python only until that has been recorded twice.

    `options` are `size`, `dynamic`, `debug`, `graph_file` and `graph_file_device`: see docs/compiling.md.
    Without `use_graph`, nothing is recorded.
    """
    chosen = Options.of(options)
    if target is None:
        return partial(oneflow_compile, use_graph=use_graph, options=options)
    if isinstance(target, Module):
        return _compile_module(target, use_graph, chosen)
    if not callable(target) or isinstance(target, type) or hasattr(target, "state_dict"):
        raise TypeError(f"oneflow_compile takes a jflow module or a function, not {target!r:.60}")
    return CompiledFunction(
        target.__wrapped__ if isinstance(target, CompiledFunction) else target, use_graph, chosen
    )
