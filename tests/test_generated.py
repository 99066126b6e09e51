import re
import struct
import subprocess
import sys
import tempfile

import jax
import numpy as np
import pytest

import jflow as flow
from examples import generated_code
from jflow import generated, nn
from jflow.engine import cache
from jflow.utils.checkpoint import checkpoint

needs_gpu = pytest.mark.skipif('flow.device("cuda").jax.platform != "gpu"', reason="needs a real GPU")
EM_CUDA = 190


def log_plus_exp(x):
    return flow.log(x) + flow.exp(x)


def test_the_stages_show_one_fused_kernel(device):
    code = flow.codegen(log_plus_exp, flow.rand(4096, device=device))
    assert "stablehlo.log" in code.stablehlo and "tensor<4096xf32>" in code.stablehlo
    (kernel,) = code.kernels
    assert re.search(rf"{kernel} = f32\[4096\]\S* fusion\(", code.hlo)
    assert f"@{kernel}(" in code.llvm_ir


def test_it_is_the_program_that_runs_even_once_that_is_cached():
    x = flow.rand(37, device="cuda") + 1
    flow.synchronize()
    before = set(cache.entries)
    result = log_plus_exp(x)
    flow.synchronize()
    (ran,) = (variant for key in set(cache.entries) - before for variant in cache.entries[key].variants)
    for _ in range(2):
        code = flow.codegen(log_plus_exp, x)
        with jax.enable_x64(True):
            assert code.stablehlo == ran.lower().as_text()
        assert code.kernels and all(kernel in ran.executable.as_text() for kernel in code.kernels)
    np.testing.assert_allclose(result.numpy(), np.log(x.numpy()) + np.exp(x.numpy()), rtol=1e-5)


def test_it_is_compiled_with_the_options_of_a_real_run(device):
    # With XLA's default options, this pair of casts is dropped.
    code = flow.codegen(lambda x: (x * 3).bfloat16().float() * 3, flow.rand(64, device=device))
    assert "bf16[" in code.hlo


def test_a_hit_in_the_persistent_cache_of_jax_hides_nothing(tmp_path):
    script = f"""
import jax, jflow as flow
jax.config.update("jax_compilation_cache_dir", {str(tmp_path)!r})
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
for _ in range(2):
    print(len(flow.codegen(flow.exp, flow.ones(9)).kernels))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["1", "1"]
    assert any(tmp_path.iterdir())


def training(device):
    flow.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.5), nn.Linear(6, 3)).to(device)
    optimizer = flow.optim.Adam(model.parameters(), lr=0.1)

    def step(x, labels):
        loss = nn.functional.cross_entropy(model(x), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    return model, step, (flow.randn(8, 4, device=device), flow.randint(3, (8,), device=device))


@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_whole_step_is_shown_and_leaves_no_trace(device, steps_before):
    def run(looks):
        model, step, batch = training(device)
        losses = [step(*batch).item() for _ in range(steps_before)]
        if looks:
            code = flow.codegen(step, *batch)
            assert len(code.programs) == 1
            assert "adam_step" in code.stablehlo and "linear_backward" in code.stablehlo
            assert "dot_general" in flow.codegen(model, batch[0]).stablehlo
        losses += [step(*batch).item() for _ in range(2)]
        return losses, {name: tensor.tolist() for name, tensor in model.state_dict().items()}

    assert run(looks=True) == run(looks=False)


def test_keywords_and_nested_inputs_reach_the_function():
    code = flow.codegen(lambda pair, fn: fn(pair["a"]) * pair["b"], {"a": flow.ones(3), "b": 2}, fn=flow.tanh)
    assert "stablehlo.tanh" in code.stablehlo


def test_save_writes_each_stage_and_no_temporary_file_stays(tmp_path, monkeypatch, device):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    code = flow.codegen(log_plus_exp, flow.rand(16, device=device))
    folder = tmp_path / "new" / "folder"
    assert set(code.save(str(folder))) == set(folder.iterdir())
    assert (folder / "program.stablehlo").read_text() == code.stablehlo
    assert (folder / "program.hlo").read_text() == code.hlo
    assert (folder / f"{code.kernels[0]}.ll").read_text() in code.llvm_ir
    assert not any(scratch.iterdir())


def test_work_on_two_devices_is_two_programs(tmp_path):
    code = flow.codegen(lambda x: x.exp().cpu().tanh(), flow.ones(8, device="cuda"))
    first, second = code.programs
    assert "exponential" in first.stablehlo and "tanh" not in first.stablehlo and "tanh" in second.stablehlo
    assert code.kernels == first.kernels + second.kernels
    code.save(tmp_path)
    assert (tmp_path / "1" / "program.hlo").read_text() == second.hlo


@pytest.mark.parametrize("stage", ["linked_ir", "ptx", "cubin"])
def test_a_gpu_stage_of_cpu_code_says_what_to_install(stage):
    with pytest.raises(RuntimeError, match=rf"{stage} exists only for an NVIDIA GPU.*jflow\[cuda\]"):
        getattr(flow.codegen(log_plus_exp, flow.ones(4)), stage)


def test_a_missing_libdevice_says_what_to_install(monkeypatch):
    def fail(*_):
        raise jax.errors.JaxRuntimeError("INTERNAL: libdevice not found at ./libdevice.10.bc")

    code = flow.codegen(log_plus_exp, flow.ones(4))
    monkeypatch.setattr(jax.stages.Lowered, "compile", fail)
    with pytest.raises(RuntimeError, match=r"cannot find libdevice.*'cuda' extra"):
        _ = code.llvm_ir


def test_a_missing_ptxas_says_what_to_install(monkeypatch):
    monkeypatch.setattr(generated.shutil, "which", lambda *_, **__: None)
    with pytest.raises(RuntimeError, match=r"ptxas.*'cuda' extra"):
        generated._find_ptxas("")


def test_functions_that_are_no_program_are_refused():
    with pytest.raises(RuntimeError, match="computes nothing"):
        flow.codegen(lambda x: x, flow.ones(3))
    with pytest.raises(RuntimeError, match="reads a tensor's value"):
        flow.codegen(lambda x: x * x.sum().item(), flow.ones(3))


def check_cubin(code):
    """It is an ELF file for this card, with every kernel's machine code."""
    cubin = code.cubin
    (machine,), (flags,) = struct.unpack_from("<H", cubin, 18), struct.unpack_from("<I", cubin, 48)
    assert cubin[:4] == b"\x7fELF" and machine == EM_CUDA
    architecture = (flags >> 8 if cubin[8] >= 8 else flags) & 0xFF  # it moved in version 8 of the ABI
    assert architecture == int(flow.device("cuda").jax.compute_capability.replace(".", ""))
    assert all(f".text.{kernel}\0".encode() in cubin for kernel in code.kernels)


@needs_gpu
def test_log_plus_exp_goes_through_libdevice_to_a_cubin(tmp_path):
    data = np.linspace(0.5, 4, 4096, dtype=np.float32)
    x = flow.tensor(data, device="cuda")
    code = flow.codegen(log_plus_exp, x)
    (kernel,) = code.kernels
    for name in ("__nv_logf", "__nv_expf"):
        assert f"call float @{name}(" in code.llvm_ir
    assert kernel in code.linked_ir and not re.search(r"declare .*@__nv_", code.linked_ir)
    assert code.ptx.count(".entry") == 1 and "__nv_" not in code.ptx
    check_cubin(code)
    code.save(tmp_path)
    assert (tmp_path / "program.cubin").read_bytes() == code.cubin
    assert (tmp_path / f"{kernel}.ptx").read_text() in code.ptx
    assert (tmp_path / f"{kernel}.linked.ll").read_text() in code.linked_ir
    np.testing.assert_allclose(log_plus_exp(x).numpy(), np.log(data) + np.exp(data), rtol=1e-5)


@needs_gpu
def test_the_many_kernels_of_a_step_make_one_cubin():
    _, step, batch = training("cuda")
    code = flow.codegen(step, *batch)
    assert len(code.kernels) > 3
    assert sorted(re.findall(r"\.entry (\w+)", code.ptx)) == sorted(code.kernels)
    check_cubin(code)


@pytest.fixture
def kernel_device(device):
    target = flow.device(device).jax
    if target.platform == "gpu" and float(target.compute_capability) < 9:
        pytest.skip("Mosaic GPU needs Hopper or later")
    return device


@pytest.mark.parametrize("shape", [(3, 5), (4, 1024)])
def test_the_example_kernel_is_silu(kernel_device, shape):
    x = flow.randn(shape, device=kernel_device, requires_grad=True)
    found, expected = generated_code.swish(x), nn.functional.silu(x)
    grads = [flow.autograd.grad(y.sum(), x)[0].numpy() for y in (found, expected)]
    np.testing.assert_allclose(found.numpy(), expected.numpy(), rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose(*grads, rtol=1e-4, atol=1e-6)
    is_gpu = flow.device(kernel_device).jax.platform == "gpu"
    assert ("mosaic_gpu" in flow.codegen(generated_code.swish, x).stablehlo) == is_gpu


def test_the_example_runs(kernel_device, tmp_path, capsys):
    assert generated_code.main(["--device", kernel_device, "--save", str(tmp_path)]) < 0.01
    assert "stablehlo.log" in capsys.readouterr().out and (tmp_path / "program.hlo").exists()


@pytest.mark.parametrize("checkpointed", [False, True])
def test_an_earlier_tape_and_its_leaves_are_left_as_they_were(checkpointed):
    fresh, used = flow.ones(2, requires_grad=True), flow.ones(2, requires_grad=True)
    used.grad, product = flow.ones(2), fresh * used
    product.retain_grad()

    def power(x):
        return x.square().square()

    loss = (checkpoint(power, product) if checkpointed else power(product)).sum()
    assert flow.codegen(lambda: loss.backward()).stablehlo
    assert fresh.grad is product.grad is None and used.grad.tolist() == [1, 1]
    loss.backward()
    assert [each.grad.tolist() for each in (fresh, used, product)] == [[4, 4], [5, 5], [4, 4]]
