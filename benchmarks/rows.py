"""What is measured, at which sizes, and the thresholds that it must meet."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial

from benchmarks import spmd, workloads
from benchmarks.modes import RIVALS

MEMORY_LIMIT = 1.2
GROWTH_LIMIT_BYTES = 2 * 2**20
KEPT_SPEED = 0.9

# Float32 sums taken in another order differ in the sixth digit, and a few updates magnify that.
FLOAT32 = 1e-4
# A GPU's convolutions keep 11 bits of each input (TF32), and each library picks its own algorithms.
CONVOLUTIONS = {"cpu": FLOAT32, "cuda": 5e-3}
# bfloat16 keeps 8 bits, and each mode rounds in other places. A loss is a mean, so most of that cancels.
BFLOAT16 = {"cuda": 5e-3}


@dataclass(frozen=True)
class Row:
    """One workload at one size. The mappings are keyed by device.

    `speed` is the least speed relative to PyTorch eager, and `speed_over_fastest` to the fastest rival.
    A `compiled` row's workload also takes a `Mode`. A row with a `load_speedup` has no rival in PyTorch:
    it times `load_graph` beside compiling.

    Each mode runs as a job of `ranks` processes. One of them then times the workload `alone`, if there is
    one, and the job must keep `KEPT_SPEED` of that relative speed. A row with `virtual_devices` runs on the
    CPU, and its rival is JAX itself.
    """

    name: str
    workload: Callable[..., workloads.Iterations]
    shape: workloads.Shape
    speed: Mapping[str, float] = field(default_factory=dict)
    tolerance: Mapping[str, float] = field(default_factory=lambda: {"cpu": FLOAT32, "cuda": FLOAT32})
    gpu_only: bool = False
    quick: bool = True
    recording_limit_ms: float | None = None
    endurance_steps: int = 0
    compiled: bool = False
    rivals: tuple[str, ...] = ("eager",)
    speed_over_fastest: Mapping[str, float] = field(default_factory=dict)
    load_speedup: float | None = None
    ranks: int = 1
    alone: Callable[..., workloads.Iterations] | None = None
    note: str = ""  # follows the input's shape in a report
    virtual_devices: int = 0

    def runs_on(self, device: str, gpus: int) -> bool:
        return not self.gpu_only if device == "cpu" else not self.virtual_devices and self.ranks <= gpus


resnet50 = partial(workloads.train, model="resnet50", classes=1000)
compiled_resnet50 = partial(workloads.train_compiled, model="resnet50", classes=1000)
inference = partial(workloads.infer_compiled, model="resnet50")
compiled_row = partial(Row, compiled=True, rivals=tuple(RIVALS), quick=False)
mlp = partial(workloads.train, model="mlp", classes=10)
ddp_row = partial(Row, ranks=2, note="ddp, world size=2")
spmd_row = partial(Row, speed={"cpu": 0.9}, quick=False, virtual_devices=8, note="8 devices")
MESSAGES = {"8B": 8, "64KB": 64_000, "1MB": 10**6, "16MB": 16 * 10**6, "100MB": 10**8}
IMAGE = (3, 224, 224)
LARGE = (4096, 1024)

ROWS = (
    *(
        Row(
            f"resnet50-b{batch}",
            resnet50,
            (batch, *IMAGE),
            speed={"cpu": 0.7, "cuda": 2.0 if batch <= 4 else 1.4},
            tolerance=CONVOLUTIONS,
            quick=batch == 2,
            recording_limit_ms=3.0,
        )
        for batch in (16, 8, 4, 2, 1)
    ),
    Row("softmax-large", workloads.softmax, LARGE, speed={"cpu": 0.7, "cuda": 1.0}),
    Row("softmax-small", workloads.softmax, (32, 128)),
    Row("mlp", mlp, (32, 64), speed={"cpu": 1.5}),
    Row("endurance", workloads.drift, (32, 64), endurance_steps=3000),
    Row(
        "resnet50-host",
        partial(resnet50, from_host=True),
        (16, *IMAGE),
        tolerance=CONVOLUTIONS,
        gpu_only=True,
    ),
    Row("evaluation", workloads.evaluate, (4, 4, *IMAGE), tolerance=CONVOLUTIONS, quick=False),
    Row("gpt-small", partial(workloads.accumulate, layers=4, heads=4, width=128), (8, 4, 64)),
    Row("gpt", partial(workloads.accumulate, layers=6, heads=6, width=384), (8, 16, 256), gpu_only=True),
    Row("copy-cast", workloads.cast, LARGE),
    Row("copy-upload", workloads.upload, LARGE, gpu_only=True),
    Row("copy-download", workloads.download, LARGE, gpu_only=True),
    compiled_row(
        "compiled-mlp",
        partial(workloads.train_compiled, model="mlp", classes=10),
        (32, 64),
        speed={"cpu": 2.5},
        quick=True,
    ),
    compiled_row(
        "compiled-resnet50-b1", compiled_resnet50, (1, *IMAGE), speed={"cuda": 3.0}, tolerance=CONVOLUTIONS
    ),
    compiled_row(
        "compiled-resnet50-b16",
        compiled_resnet50,
        (16, *IMAGE),
        speed_over_fastest={"cuda": 1.0},
        tolerance=CONVOLUTIONS,
    ),
    compiled_row("compiled-inference", inference, (1, *IMAGE), tolerance=CONVOLUTIONS),
    compiled_row(
        "compiled-module",
        partial(compiled_resnet50, whole=False),
        (1, *IMAGE),
        tolerance=CONVOLUTIONS,
        rivals=("eager", "compile", "reduce-overhead"),
    ),
    compiled_row(
        "compiled-gpt",
        partial(workloads.train_gpt_compiled, layers=6, heads=6, width=384),
        (16, 256),
        tolerance=BFLOAT16,
        gpu_only=True,
    ),
    compiled_row("load_graph", inference, (1, *IMAGE), rivals=(), load_speedup=5.0),
    *(
        ddp_row(
            f"ddp-resnet50-b{batch}",
            partial(resnet50, ddp=True),
            (batch, *IMAGE),
            alone=resnet50,
            tolerance=CONVOLUTIONS,
            quick=False,
        )
        for batch in (16, 8, 4, 2, 1)
    ),
    ddp_row("ddp-mlp", partial(mlp, ddp=True), (32, 64)),
    *(
        Row(
            f"{name}-{size}",
            workload,
            (count // 4,),
            speed={"cpu": 0.8} if count >= 10**6 else {},
            quick=False,
            ranks=2,
            note="world size=2",
        )
        for name, workload in (("send-recv", workloads.round_trip), ("all-reduce", workloads.all_reduce))
        for size, count in MESSAGES.items()
    ),
    spmd_row("pmap-step", spmd.pmap_step, spmd.PMAP_SHAPE),
    spmd_row("ring-attention", spmd.ring_attention, spmd.ATTENTION_SHAPE),
)


def select(patterns: Sequence[str], device: str, quick: bool, gpus: int = 1) -> list[Row]:
    """The device's rows that match the shell-style `patterns`, in their order, or else its usual rows."""
    rows = {row.name: row for row in ROWS if row.runs_on(device, gpus)}
    if not patterns:
        return [row for row in rows.values() if row.quick or not quick]
    chosen = {}
    for pattern in patterns:
        matches = {name: row for name, row in rows.items() if fnmatchcase(name, pattern)}
        if not matches:
            raise ValueError(f"no row on {device} matches {pattern!r}; the rows are {', '.join(rows)}")
        chosen |= matches
    return list(chosen.values())
