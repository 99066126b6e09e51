"""Which code a compiled function runs, and which names that code uses."""

from __future__ import annotations

import dis
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

# Their code is trusted to depend on nothing but its arguments.
_LIBRARIES = {
    "flax",
    "jax",
    "jaxlib",
    "jflow",
    "ml_dtypes",
    "numpy",
    "optax",
    "scipy",
    *sys.stdlib_module_names,
}
# Nor does anything that these call matter to a replay: tracing a kernel, a launch, an import, a log line.
_SELF_CONTAINED = {"jax", "importlib", "logging", "warnings", "_frozen_importlib"}
_SELF_CONTAINED |= {"jflow.engine.execution", "jflow.engine.devices"}
# Code with one of these names may read any attribute.
_REFLECTION = {"getattr", "hasattr", "vars", "dir", "attrgetter", "asdict", "astuple", "__dict__"}
_GLOBAL = {"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"}
_ATTRIBUTE = {"LOAD_ATTR", "STORE_ATTR", "DELETE_ATTR", "LOAD_SUPER_ATTR", "IMPORT_FROM"}


def package_of(module_name: object) -> str:
    return str(module_name).partition(".")[0]


def is_library(module_name: object) -> bool:
    return package_of(module_name) in _LIBRARIES or str(module_name).startswith("namedtuple_")


def _is_self_contained(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__")
    return not _SELF_CONTAINED.isdisjoint((module, package_of(module))) or frame.f_code.co_name == "__del__"


class Names(NamedTuple):
    globals: list[str]
    imports: list[str]
    attributes: set[str]
    methods: set[str]  # attributes that are only called: `optimizer.step()` does not name `trainer.step`


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> Names:
    names = Names([], [], set(), set())
    for instruction in dis.get_instructions(code):
        kind, name = instruction.opname, instruction.argval
        if kind == "LOAD_METHOD" or (kind == "LOAD_ATTR" and "NULL" in instruction.argrepr.replace(name, "")):
            names.methods.add(name)
        elif kind in _ATTRIBUTE or (isinstance(name, str) and kind == "LOAD_CONST" and name.isidentifier()):
            names.attributes.add(name)
        elif kind in _GLOBAL:
            names.globals.append(name)
        elif kind == "IMPORT_NAME":
            names.imports.append(name)
    return names


class Reach:
    """It only grows. A snapshot looks at no more than it names, so that unrelated state may change freely."""

    def __init__(self) -> None:
        self.codes: dict[int, CodeType] = {}
        self.namespaces: dict[int, tuple[dict[str, Any], dict[str, None]]] = {}  # globals, and their names
        self.attributes: set[str] = set()
        self.methods = {"forward", "__call__"}
        self.settings: set[str] = set()  # an optimizer's, whose values the code itself reads
        self.is_reflective = self.calls_next = False
        self.is_thorough = False  # every method that is named is taken to be called

    def size(self) -> int:
        return len(self.codes) + len(self.settings)

    def add(self, code: CodeType, namespace: dict[str, Any]) -> None:
        if id(code) in self.codes or is_library(namespace.get("__name__")):
            return
        self.codes[id(code)] = code
        names = _names_in(code)
        for space, used in ((namespace, names.globals), (sys.modules, names.imports)):
            self.namespaces.setdefault(id(space), (space, {}))[1].update(dict.fromkeys(used))
        self.attributes |= names.attributes
        self.methods |= names.methods
        self.is_reflective |= not _REFLECTION.isdisjoint(code.co_names)
        self.calls_next |= "next" in names.globals
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                self.add(constant, namespace)

    def names(self, name: object, value: Any) -> bool:
        """Whether the code may use the attribute `name`, which now holds `value`."""
        if name in self.methods and name not in self.attributes:
            return callable(value) or isinstance(value, classmethod | property)
        return name in self.attributes

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Add the code that this thread runs in the block."""
        entered: dict[int, tuple[CodeType, dict[str, Any]]] = {}
        collectors = {getattr(callback, "__code__", None) for callback in gc.callbacks}
        muted: FrameType | None = None

        def profile(frame: FrameType, event: str, _: object) -> None:
            nonlocal muted
            if muted is not None:
                if frame is muted and event == "return":
                    muted = None
            elif event == "call" and id(frame.f_code) not in entered:
                if frame.f_code in collectors or _is_self_contained(frame):
                    muted = frame
                else:
                    entered[id(frame.f_code)] = frame.f_code, frame.f_globals

        profiler: Any = sys.getprofile()
        sys.setprofile(profile)
        try:
            yield
        finally:
            sys.setprofile(profiler if callable(profiler) else None)
            if hasattr(profiler, "enable"):  # cProfile's, before Python 3.12
                profiler.enable()
            for code, namespace in entered.values():
                self.add(code, namespace)
