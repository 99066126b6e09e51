"""Executables on disk, so that a second process compiles nothing.

JAX's own persistent cache is a global setting, which is the user's. An entry here is machine code, so the
folder is used only if nobody else can write to it. Any trouble with an entry merely means a compile.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import pickle
import platform
import re
import secrets
import warnings
import zlib
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jaxlib
import numpy as np
import platformdirs
from jax.experimental import serialize_executable

SIZE_LIMIT = 2**31
_FORMAT = 1  # part of each key, so entries of another layout are never read
_written: dict[Path, int] = {}  # bytes stored since each folder was last measured


class Stored(NamedTuple):
    executable: Any
    bytes_needed: int  # by a launch
    data: bytes | None  # what it was loaded from


def entry(program_text: str, options: dict[str, Any], target: Any, *others: Any) -> Path | None:
    """Where this program's executable belongs, or None if there is no cache."""
    root = os.environ.get("JFLOW_CACHE_DIR", platformdirs.user_cache_dir("jflow"))
    folder = _private_folder(root) if root else None
    if folder is None:
        return None
    versions = jax.__version__, jaxlib.__version__, target.client.platform_version
    machine = target.id, target.device_kind, processor(), *(other.id for other in others)
    key = repr((_FORMAT, versions, machine, options, os.environ.get("XLA_FLAGS"), program_text))
    return folder / f"{hashlib.sha256(key.encode()).hexdigest()}.xla"


def pack(executable: Any, needed: int) -> bytes:
    """An executable that was compiled in this process: XLA leaves the code out of one that it has loaded."""
    try:
        parts = serialize_executable.serialize(executable)
    except (AttributeError, pickle.PicklingError) as error:
        raise NotImplementedError("a program that calls back into Python cannot be stored") from error
    return zlib.compress(pickle.dumps((*parts, needed)), 1)


def unpack(data: bytes, *targets: Any) -> Stored:
    code, inputs, outputs, needed = pickle.loads(zlib.decompress(data))  # zlib also verifies a checksum
    for target in targets:
        if target.platform == "gpu" and target.process_index == jax.process_index():
            _start_cudnn(target)
    executable = serialize_executable.deserialize_and_load(code, inputs, outputs, targets[0].client, targets)
    return Stored(executable, needed, data)


@cache
def _start_cudnn(target: Any) -> None:
    """A compile would have. Otherwise it starts while XLA captures a CUDA graph, where it cannot."""
    with jax.ensure_compile_time_eval():
        ones = jax.device_put(np.ones((4, 4, 8, 8), np.float32), target)
    convolve = jax.jit(lambda x: jax.lax.conv(x, x, (1, 1), "SAME")).lower(ones)
    options: dict[str, Any] = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_command_buffer": ""}
    convolve.compile(options)(ones).block_until_ready()


def load(path: Path | None, *targets: Any) -> Stored | None:
    if path is None:
        return None
    try:
        data = path.read_bytes()
        path.touch()
        return unpack(data, *targets)
    except (OSError, zlib.error, pickle.UnpicklingError, jax.errors.JaxRuntimeError):
        return None


def store(path: Path | None, executable: Any, needed: int) -> None:
    if path is None:
        return
    with contextlib.suppress(OSError, NotImplementedError, jax.errors.JaxRuntimeError):
        data = pack(executable, needed)
        write_atomically(path, data)
        _written[path.parent] = _written.get(path.parent, SIZE_LIMIT) + len(data)
        if _written[path.parent] > SIZE_LIMIT // 16:
            _written[path.parent] = 0
            _trim(path.parent)


def write_atomically(path: Path, data: bytes) -> None:
    draft = path.with_name(f".{secrets.token_hex(8)}{path.suffix}")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _trim(folder: Path) -> None:
    """Remove the entries unused for longest, until the rest fit."""
    total = 0
    entries = [(path.stat(), path) for path in folder.glob("*.xla")]
    for status, path in sorted(entries, key=lambda each: -each[0].st_mtime):
        total += status.st_size
        if total > SIZE_LIMIT:
            path.unlink(missing_ok=True)


@cache
def _private_folder(root: str) -> Path | None:
    folder = Path(root, "programs").absolute()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
        if hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o022):
            raise PermissionError("other users can write to it")
    except OSError as error:
        warnings.warn(f"not caching programs in {folder}: {error}. Set JFLOW_CACHE_DIR", stacklevel=1)
        return None
    return folder


@cache
def processor() -> str:
    """What CPU code depends on. Machines that share a home folder may differ in it."""
    listing = Path("/proc/cpuinfo")
    features = re.search(r"^(flags|Features).*", listing.read_text(), re.M) if listing.exists() else None
    return f"{platform.machine()} {features[0] if features else platform.node()}"
