"""From a variant to its executable, by way of the disk cache."""

from __future__ import annotations

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from jflow.engine import disk_cache, host_memory, preloaded
from jflow.engine.variants import Variant

# Without this, XLA drops a cast to a narrower float and back, and a result would depend on where a run falls.
_EVERYWHERE = {"xla_allow_excess_precision": False}
_CPU = {
    # The default schedule holds 70% more temporaries in a ResNet step, and is no faster.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    # Otherwise each donated weight is copied before its update.
    "xla_cpu_copy_insertion_use_region_analysis": True,
}
# A whole step replays as one CUDA graph. A few kernels launch faster without one.
_CUDA_GRAPH = {
    "xla_gpu_enable_command_buffer": (
        "FUSION,CONVOLUTION,CUDNN,CUSTOM_CALL,CUBLAS,CUBLASLT,DYNAMIC_SLICE_FUSION"
    ),
    "xla_gpu_graph_min_graph_size": 1,
}
_STEPS_WORTH_A_CUDA_GRAPH = 8
_BYTES_WORTH_TUNING_MALLOC = 2**22


def options(variant: Variant) -> dict[str, Any]:
    """XLA's options for this program. One that the user has set in XLA_FLAGS stays theirs."""
    chosen: dict[str, Any] = dict(_EVERYWHERE)
    program = variant.program
    if program.device.jax.platform == "cpu":
        chosen |= _CPU
    elif len(program.steps) >= _STEPS_WORTH_A_CUDA_GRAPH:
        chosen |= _CUDA_GRAPH
    if program.device.spans_processes and program.device.jax.platform != "cpu":
        chosen["xla_gpu_shard_autotuning"] = False  # a rank may compile what the others do not
    return {name: value for name, value in chosen.items() if name not in os.environ.get("XLA_FLAGS", "")}


def build(variant: Variant) -> bool:
    """Give `variant` its executable. True if it came from a graph file or from the disk cache."""
    if not jax.sharding.get_abstract_mesh().empty:  # the user's, which inside a jit cannot be unset
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(jax.enable_x64(True)(build), variant).result()
    chosen, place = options(variant), variant.program.device
    target, is_local = place.jax, not place.is_global
    found = None
    if preloaded.executables and is_local:
        found = _preloaded(preloaded.digest(variant, chosen), target)
    if found is None:
        lowered = variant.lower()
        text = lowered.as_text()
        variant.text_digest = hashlib.sha256(repr((text, chosen, target.id)).encode()).hexdigest()
        targets = [target] if is_local else [*place.sharding.mesh.devices.flat]
        path = None if place.spans_processes else disk_cache.entry(text, chosen, *targets)
        found = _preloaded(variant.text_digest, target) or disk_cache.load(path, *targets)
    if found is None:
        executable = lowered.compile(chosen)
        memory = executable.memory_analysis()
        needed = memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
        disk_cache.store(path, executable, needed)
    variant.executable, variant.bytes_needed, variant.loaded_from = found or (executable, needed, None)
    if not variant.adopt(variant.executable):
        return build(variant)
    if target.platform == "cpu" and variant.bytes_needed >= _BYTES_WORTH_TUNING_MALLOC:
        host_memory.keep_freed_blocks()
        host_memory.release()
    return found is not None


def _preloaded(key: str | None, target: Any) -> disk_cache.Stored | None:
    found = preloaded.executables.get(key or "")
    return disk_cache.unpack(found, target) if isinstance(found, bytes) else found
