"""Which code a compiled function runs, and which names that code uses."""

from __future__ import annotations

import dis
import gc
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import accumulate, takewhile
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
_REFLECTION = ("getattr", "hasattr", "vars", "dir", "attrgetter", "asdict", "astuple", "__dict__")
_ANY = "*"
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


def _has_name(instructions: list[dis.Instruction], start: int) -> bool:
    """Whether the call that starts here is `getattr(a.b, "name", ...)`, with the name spelt out."""
    if instructions[start].argval not in ("getattr", "hasattr"):
        return False
    arguments = takewhile(lambda each: "CALL" not in each.opname, instructions[start + 1 : start + 12])
    kinds = " ".join("NAME" if each.opname == "LOAD_CONST" else each.opname for each in arguments)
    return bool(
        re.fullmatch(r"LOAD_(FAST|GLOBAL|DEREF)( LOAD_ATTR)* NAME( NAME| LOAD_(FAST|GLOBAL|DEREF))?", kinds)
    )


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> Names:
    names = Names([], [], set(), set())
    instructions = list(dis.get_instructions(code))
    for at, instruction in enumerate(instructions):
        kind, name = instruction.opname, instruction.argval
        if kind == "MATCH_CLASS" or (
            kind != "LOAD_CONST" and name in _REFLECTION and not _has_name(instructions, at)
        ):
            names.attributes.add(_ANY)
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
        self.codes: dict[int, tuple[CodeType, dict[str, Any]]] = {}  # each with its globals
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
        self.codes[id(code)] = code, namespace
        names = _names_in(code)
        # An import may be relative to any of the packages around the code.
        packages = [*accumulate(str(namespace.get("__package__") or "").split("."), "{}.{}".format)]
        imports = [f"{package}.{name}".strip(".") for package in ("", *packages) for name in names.imports]
        for space, used in ((namespace, names.globals), (sys.modules, imports)):
            self.namespaces.setdefault(id(space), (space, {}))[1].update(dict.fromkeys(used))
        self.attributes |= names.attributes
        self.methods |= names.methods
        self.is_reflective |= _ANY in names.attributes
        self.calls_next |= "next" in names.globals
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                self.add(constant, namespace)

    def names(self, name: object, value: Any) -> bool:
        """Whether the code may use the attribute `name`, which now holds `value`."""
        if name in self.methods and name not in self.attributes:
            return callable(value) or isinstance(value, classmethod | property)
        return name in self.attributes

    def pass_on(self) -> None:
        """Tell whoever is watching this thread of this code, whose trace stands in for running it."""
        if (watcher := getattr(sys.getprofile(), "reach", None)) is not None:
            for code, namespace in self.codes.values():
                watcher.add(code, namespace)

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
        profile.reach = self  # type: ignore[attr-defined]
        sys.setprofile(profile)
        try:
            yield
        finally:
            sys.setprofile(profiler if callable(profiler) else None)
            if hasattr(profiler, "enable"):  # cProfile's, before Python 3.12
                profiler.enable()
            for code, namespace in entered.values():
                self.add(code, namespace)
