"""The code that XLA generates for a function, at every stage."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import tempfile
import uuid
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jflow.capture.dry_run import dry_run
from jflow.engine import compiler

_INSTALL = "Install jflow's 'cuda' extra, or the CUDA toolkit with CUDA_ROOT set to its folder"
# The functions that a module of LLVM IR or PTX offers to be launched.
_KERNEL = re.compile(r'^(?:define (?:ptx_kernel void|ptr) @"?|\.visible \.entry )([\w.$-]+)', re.M)


class _Compiled(NamedTuple):
    """XLA generates many small modules. Each is listed under the name of its first kernel."""

    hlo: str
    llvm_ir: dict[str, str]
    linked_ir: dict[str, str]
    ptx: dict[str, str]
    cuda_root: str


class _Program:
    """One executable's stages, each made when it is first asked for."""

    def __init__(self, lowered: Any, options: dict[str, Any], platform: str) -> None:
        self.lowered, self.options, self.is_gpu = lowered, options, platform == "gpu"
        self.stablehlo: str = lowered.as_text()

    @cached_property
    def compiled(self) -> _Compiled:
        with tempfile.TemporaryDirectory(prefix="jflow-codegen-") as folder:
            hlo = self._compile_into(folder)
            # Only the program's own files: the autotuner compiles candidates under other names.
            own = f"*.{re.findall(r'HloModule ([^,]+)', hlo)[0]}.*"

            def read(suffix: str) -> list[str]:
                return [path.read_text() for path in Path(folder).glob(own + suffix)]

            roots = re.findall(r'xla_gpu_cuda_data_dir: "(.*)"', "".join(read("debug_options")))
            stages = [_by_kernel(read(suffix)) for suffix in ("ir-no-opt.ll", "ir-with-opt.ll", "ptx")]
        return _Compiled(hlo, stages[0], stages[1], stages[2], "".join(roots[:1]))

    def _compile_into(self, folder: str) -> str:
        dumping = {
            "xla_dump_to": folder,
            # A hit in JAX's persistent cache would write nothing. Its key has this, but not the folder.
            "xla_dump_emitter_re": f"^(llvm|ptx|{uuid.uuid4().hex})$",
            "xla_gpu_kernel_cache_file": "",
        }
        try:
            return self.lowered.compile(self.options | dumping).as_text()
        except jax.errors.JaxRuntimeError as error:
            if "libdevice" not in str(error):
                raise
            raise RuntimeError(f"XLA cannot find libdevice, CUDA's math library. {_INSTALL}") from error

    @cached_property
    def cubin(self) -> bytes:
        modules = self.compiled.ptx
        if not modules:
            raise RuntimeError("there is no cubin: this program only calls libraries, which .hlo names")
        (target,) = {*re.findall(r"^\.target (\w+)", "\n".join(modules.values()), re.M)}
        with tempfile.TemporaryDirectory(prefix="jflow-codegen-") as folder:
            sources = [path.name for path in _write(Path(folder), modules, ".ptx")]
            command = [_find_ptxas(self.compiled.cuda_root), f"-arch={target}", "-o", "cubin", *sources]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"{command[0]} cannot assemble the PTX: {done.stderr.strip()}")
            return Path(folder, "cubin").read_bytes()

    def save(self, folder: Path) -> list[Path]:
        compiled = self.compiled
        cubin = self.cubin if compiled.ptx else None  # first, so that an error leaves nothing half saved
        folder.mkdir(parents=True, exist_ok=True)
        paths = _write(folder, {"program.stablehlo": self.stablehlo, "program.hlo": compiled.hlo})
        paths += _write(folder, compiled.llvm_ir, ".ll")
        if cubin is not None:
            paths += _write(folder, compiled.linked_ir, ".linked.ll") + _write(folder, compiled.ptx, ".ptx")
            paths.append(folder / "program.cubin")
            paths[-1].write_bytes(cubin)
        return paths


class GeneratedCode:
    """What `codegen` returns. A stage of several programs or modules has them one after another."""

    def __init__(self, programs: Sequence[_Program]) -> None:
        self._programs = programs

    @property
    def programs(self) -> list[GeneratedCode]:
        """Each executable alone, in the order of running. Most functions are one."""
        return [GeneratedCode([program]) for program in self._programs]

    @property
    def stablehlo(self) -> str:
        """What jflow gives to XLA."""
        return "\n".join(program.stablehlo for program in self._programs)

    @property
    def hlo(self) -> str:
        """The optimized program: its fusions, layouts and calls to libraries."""
        return "\n".join(program.compiled.hlo for program in self._programs)

    @property
    def llvm_ir(self) -> str:
        """The kernels as they are emitted. For a GPU that is NVVM IR, which calls libdevice."""
        return _joined(program.compiled.llvm_ir for program in self._programs)

    @property
    def linked_ir(self) -> str:
        """The GPU kernels once libdevice is linked in and LLVM has optimized them."""
        return _joined(program.compiled.linked_ir for program in self._on_gpu("linked_ir"))

    @property
    def ptx(self) -> str:
        """The GPU kernels in NVIDIA's portable assembly language."""
        return _joined(program.compiled.ptx for program in self._on_gpu("ptx"))

    @property
    def cubin(self) -> bytes:
        """The GPU kernels as one ELF file of machine code for the card, which `ptxas` makes from the PTX."""
        program, *others = self._on_gpu("cubin")
        if others:
            raise RuntimeError(
                f"this function runs as {len(others) + 1} GPU programs, each with a cubin of its own; "
                "use .programs[i].cubin or .save(folder)"
            )
        return program.cubin

    @property
    def kernels(self) -> list[str]:
        """The names of the kernels that XLA generates, which leaves out library calls and Pallas kernels."""
        return _KERNEL.findall(self.llvm_ir)

    def save(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Write every stage, and return the files' paths. Several programs get a numbered folder each."""
        if len(self._programs) == 1:
            return self._programs[0].save(Path(folder))
        return [path for at, each in enumerate(self._programs) for path in each.save(Path(folder, str(at)))]

    def _on_gpu(self, stage: str) -> list[_Program]:
        found = [program for program in self._programs if program.is_gpu]
        if not found:
            raise RuntimeError(
                f"{stage} exists only for an NVIDIA GPU, and this function runs on the CPU, where llvm_ir is "
                "the last stage. Install jflow's 'cuda' extra (pip install 'jflow[cuda]') on a machine with "
                "a GPU, and move the inputs there with .to('cuda')"
            )
        return found

    def __repr__(self) -> str:
        platforms = ", ".join("GPU" if program.is_gpu else "CPU" for program in self._programs)
        return f"<GeneratedCode for {platforms}>"


def codegen(fn: Callable[..., Any], /, *example_inputs: Any, **example_keywords: Any) -> GeneratedCode:
    """The code that jflow generates for a function, a module or a whole training step on such inputs.

    `fn` is called once, and what it does to tensors and to random state is not kept.
    """
    variants = dry_run(fn, example_inputs, example_keywords)
    if not variants:
        raise RuntimeError(
            "there is no code to show: this function computes nothing from tensors. "
            "Have it return what it computes"
        )
    with jax.enable_x64(True):
        return GeneratedCode(
            [
                _Program(each.lower(), compiler.options(each), each.program.device.jax.platform)
                for each in variants
            ]
        )


def _by_kernel(modules: Iterable[str]) -> dict[str, str]:
    named: dict[str, str] = {}
    for first, text in sorted((min(_KERNEL.findall(text), default="support"), text) for text in modules):
        named[f"{first}.{len(named)}" if first in named else first] = text
    return named


def _joined(stages: Iterable[dict[str, str]]) -> str:
    return "\n".join(text for modules in stages for text in modules.values())


def _write(folder: Path, texts: dict[str, str], suffix: str = "") -> list[Path]:
    paths = [folder / (name + suffix) for name in texts]
    for path, text in zip(paths, texts.values()):
        path.write_text(text)
    return paths


def _find_ptxas(cuda_root: str) -> str:
    """XLA's own toolkit comes first, since an older `ptxas` may not know its version of PTX."""
    roots = [cuda_root, os.environ.get("CUDA_HOME"), "/usr/local/cuda"]
    folders = [os.path.join(root, "bin") for root in roots if root]
    found = shutil.which("ptxas", path=os.pathsep.join([*folders, *os.get_exec_path()]))
    if found is None:
        raise RuntimeError(f"a cubin is made by ptxas, which cannot be found. {_INSTALL}")
    return os.path.abspath(found)
