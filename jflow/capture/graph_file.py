"""A compiled function's executables in a file. docs/compiling.md describes the format."""

from __future__ import annotations

import io
import json
import os
import pickle
import zipfile
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import jax
import jaxlib

from jflow.engine import cache, compiler, disk_cache, preloaded
from jflow.engine.devices import device
from jflow.engine.variants import Variant

FORMAT = 1
_KIND = "jflow graph"


class GraphFileError(RuntimeError):
    """A graph file is damaged, or was made for something else."""


def _hardware(name: str) -> dict[str, str]:
    target = device(name).jax
    kind = disk_cache.processor() if target.platform == "cpu" else target.device_kind
    return {"kind": kind, "runtime": target.client.platform_version}


def _versions() -> dict[str, str]:
    return {"JAX version": jax.__version__, "jaxlib version": jaxlib.__version__}


@dataclass
class Archive:
    """Executables, with what is needed to find them without tracing."""

    programs: dict[bytes, dict[str, Any]] = field(default_factory=dict)  # for each, its device and keys
    calls: dict[str, preloaded.Traced] = field(default_factory=dict)

    def collect(self, entries: Iterable[cache.Entry]) -> bool:
        """Add their executables. True if any is new. Those for a placement are left to be compiled again."""
        local = [entry for entry in entries if not entry.program.device.is_global]
        return sum(self._add(variant) for entry in local for variant in entry.variants) > 0

    def _add(self, variant: Variant) -> bool:
        keys = {"calls": preloaded.digest(variant, compiler.options(variant)), "text": variant.text_digest}
        keys = {kind: key for kind, key in keys.items() if key}
        if any(keys.items() <= known["keys"].items() for known in self.programs.values()):
            return False
        data = variant.loaded_from or disk_cache.pack(variant.executable, variant.bytes_needed)
        self.programs.setdefault(data, {"device": str(variant.program.device), "keys": {}})["keys"] |= keys
        for call, *_ in variant.program.steps:
            if described := preloaded.describe(call):
                outputs = [(spec.shape, spec.dtype) for spec in call.outputs]
                structure = getattr(call, "structure", None)
                self.calls[described] = preloaded.Traced(outputs, call.checks, call.guards, structure)
        return True

    def to_bytes(self, model: dict[str, str]) -> bytes:
        header = {
            "kind": _KIND,
            "format": FORMAT,
            "versions": _versions(),
            "source": preloaded.source_digest(),
            "model": model,
            "devices": {each["device"]: _hardware(each["device"]) for each in self.programs.values()},
            "programs": list(self.programs.values()),
        }
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as file:
            file.writestr("header.json", json.dumps(header, indent=1))
            file.writestr("calls.pickle", pickle.dumps({k: tuple(v) for k, v in self.calls.items()}))
            for at, data in enumerate(self.programs):
                file.writestr(f"programs/{at}", data)
        return buffer.getvalue()

    def load(
        self, source: Any, model: dict[str, str], devices: set[str], *, at_once: bool, moved: bool
    ) -> None:
        """Check a file against `model` on `devices`, and offer its programs to the engine.

        With `moved`, the file may have been made on another card.
        """
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the graph"
        try:
            with zipfile.ZipFile(source) as file:
                header = json.loads(file.read("header.json"))
                _check(name, header, model, devices, moved)
                programs = {file.read(f"programs/{at}"): each for at, each in enumerate(header["programs"])}
                # Another release may lower the same calls differently. Its programs are found by their text.
                is_current = header["source"] == preloaded.source_digest()
                calls = pickle.loads(file.read("calls.pickle")) if is_current else {}
        except (zipfile.BadZipFile, zlib.error, KeyError, json.JSONDecodeError) as error:
            raise GraphFileError(
                f"{name} is damaged, or is not a graph file ({error}); make it again with save_graph"
            ) from None
        for data, program in programs.items():
            ready = at_once and (not moved or program["device"] in devices)
            stored = disk_cache.unpack(data, device(program["device"]).jax) if ready else data
            preloaded.executables.update(dict.fromkeys(program["keys"].values(), stored))
        self.programs |= programs
        self.calls |= {described: preloaded.Traced(*traced) for described, traced in calls.items()}
        preloaded.calls |= self.calls

    def withdraw(self) -> None:
        for program in self.programs.values():
            for key in program["keys"].values():
                preloaded.executables.pop(key, None)


def _check(name: str, header: dict[str, Any], model: dict[str, str], devices: set[str], moved: bool) -> None:
    def require(what: str, saved: Any, found: Any) -> None:
        if saved != found:
            raise GraphFileError(
                f"{name} was made for another {what}: {saved} in the file, and {found} here. "
                "Delete it, and make it again with save_graph"
            )

    require("program", header["kind"], _KIND)
    require("file format", header["format"], FORMAT)
    for what, version in _versions().items():
        require(what, header["versions"][what], version)
    for path in {**header["model"], **model}:
        require("model", *(f"{path} is {each.get(path, 'missing')}" for each in (header["model"], model)))
    saved = header["devices"]
    like = {device(other).type: other for other in reversed(saved)} if moved else {}  # the first of each type
    for own in sorted(devices):
        require("device", own if own in saved or device(own).type in like else ", ".join(saved), own)
    for own in devices if moved else saved:
        made, found = saved.get(own) or saved[like[device(own).type]], _hardware(own)
        if made != found and device(own).type == "cpu" and made["runtime"] == found["runtime"]:
            features = sorted(set(made["kind"].split()) ^ set(found["kind"].split()))
            require("device", f"a processor that differs in {', '.join(features)}", "this one")
        require("device", made, found)
