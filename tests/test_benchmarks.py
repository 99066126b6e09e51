import json
import math
import warnings
from functools import partial

import pytest
import torch

import jflow
from benchmarks import compare, models, modes, report, rows, runner, verdict, workloads
from benchmarks.__main__ import main
from jflow.compile import UncompiledWarning

MIB = 2**20


def side(rounds_s, **more):
    return {"rounds_s": rounds_s, "first_steps_s": [2.0, 0.5], "peak_bytes": MIB, "growth_bytes": MIB, **more}


def result(**changes_to_jflow):
    """A row that meets every threshold."""
    endurance = {"steps": 3000, "new_programs": 0, "bytes": [MIB, MIB]}
    ours = side([1.1, 1.15, 9.0], compiled=0, loaded=2, recording_ms=2.0, endurance=endurance)
    return {
        "name": "resnet50",
        "input_shape": [16, 3, 224, 224],
        "environment": {"device_name": "Some GPU", "torch": "2.13.0"},
        "processes_at_once": 4,
        "speed_threshold": 1.4,
        "fastest_threshold": None,
        "recording_limit_ms": 3.0,
        "steps": 100,
        "cold": side([], compiled=2, loaded=0),
        "jflow": ours | changes_to_jflow,
        "rivals": {"eager": side([1.73, 1.7, 1.8], difference=1e-6)},
    }


def race(graph_seconds, **rivals):
    """A row with several rivals, of which the CUDA graph is the fastest."""
    row = result() | {"fastest_threshold": 1.0}
    row["rivals"] |= {
        "compile": {"rounds_s": [1.5] * 3, "first_steps_s": [60.0, 1.0], "difference": 0},
        "cuda-graph": {"rounds_s": [graph_seconds] * 3, "first_steps_s": [3.0, 1.0], "difference": 0},
        **rivals,
    }
    return row


def loading(seconds=2.0, compiled=0):
    return {
        "name": "load_graph",
        "input_shape": [1],
        "environment": {"device_name": "Some GPU"},
        "difference": 0,
        "load_threshold": 5.0,
        "file_bytes": MIB,
        "compiling": {"first_steps_s": [12.0, 0.1], "compiled": 2},
        "loading": {"first_steps_s": [seconds, 0.1], "compiled": compiled},
    }


def page(*results):
    return report.markdown({"command": "python -m benchmarks", "rows": results})


def test_the_report_gives_the_median_round_in_oneflows_format():
    assert report.text(result()).splitlines()[:3] == [
        "jflow resnet50 time: 11.5ms (= 1150.0ms / 100, input_shape=[16, 3, 224, 224])",
        "PyTorch resnet50 time: 17.3ms (= 1730.0ms / 100, input_shape=[16, 3, 224, 224])",
        "Relative speed: 1.50 (= 17.3ms / 11.5ms)",
    ]


@pytest.mark.parametrize(
    ("changes", "miss"),
    [
        ({}, None),
        ({"rounds_s": [1.3, 1.3, 1.3]}, "relative speed 1.33 is under 1.4"),
        ({"peak_bytes": 1.25 * MIB}, "peak memory is 1.25x"),
        ({"recording_ms": 3.1}, "recording takes 3.10ms"),
        ({"compiled": 1}, "a second process compiled 1"),
        ({"endurance": {"steps": 3000, "new_programs": 2, "bytes": [0, 0]}}, "2 new programs after"),
        ({"endurance": {"steps": 3000, "new_programs": 0, "bytes": [0, 3 * MIB]}}, "grew by 3.0MiB"),
    ],
)
def test_a_missed_threshold_is_shown_and_fails_a_check(changes, miss, tmp_path, capsys):
    path = tmp_path / "results.json"
    path.write_text(json.dumps({"command": "python -m benchmarks", "rows": [result(**changes)]}))
    assert main(["--markdown", str(path)]) == 0
    assert main(["--markdown", str(path), "--check"]) == (1 if miss else 0)
    assert len(verdict.misses(result(**changes))) == (1 if miss else 0)
    if miss:
        assert miss in capsys.readouterr().out
        assert miss in report.text(result(**changes))


def test_markdown_names_the_device_and_labels_shared_cold_starts():
    failed = {"name": "broken", "error": "RuntimeError: no memory"}
    tables = page(failed, result())
    assert "`python -m benchmarks` on Some GPU; torch 2.13.0." in tables
    assert "| `resnet50` | [16, 3, 224, 224] | 11.5 | 17.3 | **1.50** | 0.20 to 1.57 | 1.4 |" in tables
    assert "2.000 (4 at once)" in tables
    assert "`broken` **failed**: RuntimeError: no memory" in tables


def test_every_mode_is_reported_and_the_fastest_sets_the_bar():
    assert verdict.misses(race(1.2)) == []
    assert verdict.misses(race(0.92)) == [
        "speed 0.80 relative to the fastest, PyTorch CUDA graph, is under 1.0"
    ]
    assert "Relative speed to torch.compile: 1.30 (= 15.0ms / 11.5ms)" in report.text(race(0.92))
    tables = page(race(0.92))
    assert "| torch.compile | 15.0 | 1.30 | 0.17 to 1.36 |  | 60.000 (4 at once) | 61.00 |" in tables
    assert "| PyTorch CUDA graph | 9.20 | **0.80** | 0.10 to 0.84 | 1.0 | 3.000 (4 at once) |" in tables


@pytest.mark.parametrize("rival", ["eager", "compile"])
def test_a_failed_rival_fails_the_run_and_leaves_the_other_figures(rival, tmp_path, capsys):
    row, path = race(1.2, **{rival: {"error": "OSError: no compiler"}}), tmp_path / "results.json"
    path.write_text(json.dumps({"command": "python -m benchmarks", "rows": [row]}))
    assert main(["--markdown", str(path)]) == 1
    for shown in (capsys.readouterr().out, report.text(row)):
        assert f"{modes.MODES[rival].label}: OSError: no compiler" in shown
        assert "1.04" in shown


def test_loading_must_be_soon_and_compile_nothing():
    assert verdict.misses(loading()) == []
    assert verdict.misses(loading(seconds=3.0)) == ["loading is 4.00x sooner, under 5.0x"]
    assert verdict.misses(loading(compiled=1)) == ["the loading process compiled 1 programs"]
    assert "6.00x sooner (= 12.000s / 2.000s" in report.text(loading())
    assert "| `load_graph` | 12.000 | 2.000 | **6.00** | 5.0 | 0 | 1.0 |" in page(loading(), result())


def test_a_job_must_keep_its_share_of_one_processs_speed():
    def job(alone_seconds):
        row = result(alone_rounds_s=[1.0], peak_bytes=9 * MIB)
        row["rivals"]["eager"]["alone_rounds_s"] = [alone_seconds]
        return row | {"note": "ddp, world size=2", "kept_threshold": 0.9, "memory_limit": None}

    assert verdict.misses(job(1.6)) == []
    assert verdict.misses(job(2.0)) == ["it keeps 75% of one process's relative speed, under 90%"]
    assert "input_shape=[16, 3, 224, 224], ddp, world size=2)" in report.text(job(2.0))
    assert "| `resnet50` | 2.00 | 1.50 | **75%** | 90% |" in page(job(2.0))


def test_jax_is_named_where_it_is_the_rival():
    row = result() | {"beside_jax": True}
    assert "JAX resnet50 time: 17.3ms" in report.text(row)
    assert "| JAX, ms |" in page(row) and "PyTorch" not in page(row)


def test_results_within_the_tolerance_agree():
    assert compare.check_agreement([[2.001], [0, 0]], [[2.0], [0, 0]], 1e-3) == pytest.approx(5e-4)


@pytest.mark.parametrize("loss", [2.01, math.nan, math.inf])
def test_a_later_loss_that_differs_is_caught(loss):
    with pytest.raises(compare.Mismatch, match=f"result 1 .*{loss}.*2.0"):
        compare.check_agreement([[3.0], [loss]], [[3.0], [2.0]], 1e-3)


def test_selecting_rows():
    def names(*patterns, device="cpu", quick=False, gpus=1):
        return [row.name for row in rows.select(patterns, device, quick, gpus)]

    assert names("mlp", "resnet50-b[12]", "ml*", quick=True) == ["mlp", "resnet50-b2", "resnet50-b1"]
    assert names("copy-*") == ["copy-cast"]
    assert set(names(quick=True)) < set(names())
    assert "gpt" in set(names(device="cuda")) - set(names())
    assert "ddp-mlp" in set(names(device="cuda", gpus=2)) - set(names(device="cuda"))
    with pytest.raises(ValueError, match=r"no row on cpu matches 'copy-upload'.*copy-cast"):
        names("mlp", "copy-upload")


@pytest.mark.parametrize(
    "argv",
    [["no-such-row"], ["--rounds", "0"], ["--seconds", "nan"], ["--device", "cpu", "--rivals", "cuda-graph"]],
)
def test_bad_arguments_are_refused(argv, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert argv[-1] in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("workload", "shape"),
    [
        (partial(workloads.train, model="mlp", classes=10, from_host=True), (4, 64)),
        (partial(workloads.accumulate, layers=1, heads=2, width=8), (2, 2, 4)),
        (workloads.softmax, (4, 8)),
        (workloads.cast, (4, 8)),
        (workloads.upload, (4, 8)),
        (workloads.download, (4, 8)),
    ],
)
def test_a_workload_gives_the_same_results_under_both_libraries(workload, shape, device):
    def samples(lib, device):
        iterations = workload(lib, device, shape)
        return [runner.sample(value) for _ in range(4) for value in next(iterations)]

    assert compare.check_agreement(samples(jflow, device), samples(torch, "cpu"), math.inf) < rows.FLOAT32


COMPILED = [
    (partial(workloads.train_compiled, model="mlp", classes=10), (4, 64), rows.FLOAT32),
    (partial(workloads.infer_compiled, model="mlp"), (4, 64), rows.FLOAT32),
    (partial(workloads.train_gpt_compiled, layers=1, heads=2, width=16), (4, 16), rows.BFLOAT16["cuda"]),
]
COMPILED_MODULE = (partial(COMPILED[0][0], whole=False), (4, 64), rows.FLOAT32)
CONVOLUTIONAL = (partial(workloads.train_compiled, model="small", classes=10), (2, 3, 64, 64), 5e-3)


@pytest.fixture
def small_resnet(monkeypatch):
    small = partial(models.resnet, depths=(1, 1, 1, 1), bottleneck=True, width=8, num_classes=10)
    monkeypatch.setattr(models, "small", small, raising=False)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def checked_steps(workload, shape, lib, mode, device):
    with warnings.catch_warnings():
        iterations = workload(lib, device, shape, mode(lib))
        next(iterations)
        return [runner.sample(*next(iterations)) for _ in range(runner.CHECKED_COMPILED_STEPS)]


@pytest.mark.parametrize(("workload", "shape", "tolerance"), [*COMPILED, COMPILED_MODULE])
def test_a_compiled_workload_gives_pytorchs_results(workload, shape, tolerance):
    ours = checked_steps(workload, shape, jflow, modes.OneflowCompile, "cuda")
    theirs = checked_steps(workload, shape, torch, modes.Mode, "cpu")
    assert compare.check_agreement(ours, theirs, math.inf) < tolerance


@pytest.mark.parametrize(("mode", "device"), [(modes.Tuned, "cpu"), (modes.CudaGraph, "cuda")])
@pytest.mark.parametrize(("workload", "shape", "tolerance"), [*COMPILED, CONVOLUTIONAL])
def test_a_rival_gives_eagers_results(mode, device, workload, shape, tolerance, small_resnet):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("a CUDA graph needs a real GPU")
    ours, theirs = (checked_steps(workload, shape, torch, each, device) for each in (mode, modes.Mode))
    assert compare.check_agreement(ours, theirs, math.inf) < tolerance


def test_a_step_that_runs_uncompiled_is_an_error():
    def branching(lib, device, shape, mode):
        step = mode.step(lambda x: x.sum() if x.sum() > 0 else -x.sum())
        while True:
            yield (step(lib.ones(shape)).item(),)

    with pytest.raises(UncompiledWarning):
        checked_steps(branching, (2,), jflow, modes.OneflowCompile, "cpu")


def test_load_graph_in_real_processes_compiles_nothing():
    row = rows.Row("load", *COMPILED[1][:2], compiled=True, rivals=(), load_speedup=5.0)
    settings = compare.Settings("cpu", ["eager"], rounds=1, seconds=0.01, jobs=2, cold=True, timeout=120)
    (measured,) = compare.measure([row], settings)
    assert verdict.failures(measured) == []
    assert measured["compiling"]["compiled"] > measured["loading"]["compiled"] == 0


def test_a_job_of_each_library_gives_the_same_losses():
    row = rows.ddp_row("job", partial(rows.mlp, ddp=True), (4, 64), alone=rows.mlp)
    settings = compare.Settings("cpu", ["eager"], rounds=1, seconds=0.01, jobs=2, cold=False, timeout=120)
    (measured,) = compare.measure([row], settings)
    assert verdict.failures(measured) == []
    assert all(len(side["alone_rounds_s"]) == 1 for side in verdict.sides(measured).values())


MISMATCHED = """
from itertools import repeat

def workload(lib, device, shape):
    yield ()
    yield from repeat((1.0 if lib.__name__ == "torch" else 2.0,))

def one_rival_breaks(lib, device, shape, mode):
    yield ()
    yield from repeat((1.0,), 20 if mode.label == "torch.compile" else 10**9)
    raise OSError("broken while timed")
"""


def test_a_run_in_real_processes_goes_on_past_a_mismatch_and_a_broken_rival(tmp_path, monkeypatch, capsys):
    (tmp_path / "mismatched.py").write_text(MISMATCHED)
    monkeypatch.syspath_prepend(tmp_path)
    from mismatched import one_rival_breaks, workload

    bad = rows.Row("bad", workload, ())
    good = rows.Row("good", workloads.drift, (4, 64), recording_limit_ms=math.inf, endurance_steps=100)
    partly = rows.Row("partly", one_rival_breaks, (), compiled=True, rivals=tuple(modes.RIVALS))
    monkeypatch.setattr(rows, "ROWS", (bad, partly, good))
    path = tmp_path / "results.json"

    assert (
        main(["--quick", "--rivals", "compile", "--seconds", "0.01", "--jobs", "3", "--json", str(path)]) == 1
    )

    bad, partly, good = json.loads(path.read_text())["rows"]
    assert "Mismatch" in bad["error"]
    assert list(partly["rivals"]) == ["eager", "compile"]
    assert "broken while timed" in partly["rivals"]["compile"]["error"]
    assert len(partly["rivals"]["eager"]["rounds_s"]) == 3
    assert "Relative speed" in capsys.readouterr().out
    assert len(good["jflow"]["rounds_s"]) == len(good["rivals"]["eager"]["rounds_s"]) == 3
    assert good["cold"]["loaded"] == good["jflow"]["compiled"] == 0
    assert good["cold"]["compiled"] == good["jflow"]["loaded"] > 0
    assert good["jflow"]["endurance"]["new_programs"] == 0
    assert "recording_ms" in good["jflow"]
