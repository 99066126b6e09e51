"""Autocast against PyTorch's: on the CPU for real, and for "cuda" on its tensors that hold no data."""

import contextlib
import threading

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import jflow as flow
import jflow.nn.functional as F
from jflow import nn
from jflow.engine import schedule, sites
from jflow.ops.autocast import POLICIES
from jflow.ops.declare import OPS
from tests.op_table.checks import run
from tests.op_table.exchange import assert_matches, describe, flow_dtype, map_tensors, tensors_in, to_flow
from tests.op_table.table import ROWS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@contextlib.contextmanager
def torch_autocast(device):
    """`torch.autocast`, which would turn itself off for "cuda" on a machine with no GPU."""
    torch.set_autocast_enabled(device, True)
    try:
        yield
    finally:
        torch.set_autocast_enabled(device, False)
        torch.clear_autocast_cache()


def cast(sample, dtype, device="cpu"):
    def convert(tensor):
        if device == "cpu":
            return tensor.to(dtype) if tensor.is_floating_point() else tensor
        return torch.empty(
            tensor.shape, dtype=dtype if tensor.is_floating_point() else tensor.dtype, device=device
        )

    return map_tensors(convert, sample)


def dtypes_in(result):
    return [str(tensor.dtype).rpartition(".")[2] for tensor in tensors_in(result)]


def test_the_policies_name_real_ops():
    assert {*POLICIES["cpu"], *POLICIES["cuda"]} <= set(OPS)


def test_every_op_gives_pytorchs_dtypes(device):
    low = torch.bfloat16 if device == "cpu" else torch.float16
    wrong, compared = [], set()
    left_out = {"complex"}  # jflow has no complex32
    if torch.__version__ < "2.13":  # 2.11 has no policy for it
        left_out.add("rms_norm")
    for row in (row for row in ROWS if left_out.isdisjoint(row.kernels)):
        has_policy = not POLICIES[device].keys().isdisjoint(row.kernels)
        for sample in row.samples(torch.float32, 4 if has_policy else 1)[: 6 if has_policy else 1]:
            for dtype in (torch.float32, low):
                fake = FakeTensorMode() if device == "cuda" else contextlib.nullcontext()
                try:
                    with fake, torch_autocast(device):
                        args, kwargs = cast(sample, dtype, device)
                        expected = row.function(torch, *args, **kwargs)
                except Exception:  # it needs the data, or has no 16-bit kernel
                    continue
                args, kwargs = to_flow(cast(sample, dtype), device)
                with flow.autocast(device):
                    found = dtypes_in(row.function(flow, *args, **kwargs))
                compared.update(row.kernels)
                if found != dtypes_in(expected):
                    wrong.append(
                        f"{row.name}{describe(cast(sample, dtype))}: {found}, not {dtypes_in(expected)}"
                    )
        schedule.run_pending()
    assert not wrong, "\n".join(wrong)
    assert set(POLICIES[device]) - compared <= {"binary_cross_entropy", *left_out}


def test_values_and_gradients_are_pytorchs(monkeypatch):
    monkeypatch.setattr(sites, "CREDIT", float("inf"))
    pending = []
    for row in ROWS:
        if not POLICIES["cpu"].keys().isdisjoint(row.kernels):
            sample = max(row.samples(torch.float32, 3), key=lambda each: tensors_in(each)[0].numel())
            is_lowered = POLICIES["cpu"].get(row.kernels[0]) is POLICIES["cpu"]["mm"] or row.name == "einsum"
            sample = cast(sample, torch.float32 if is_lowered else torch.bfloat16)
            sample = map_tensors(lambda x: (x / 4).requires_grad_() if x.is_floating_point() else x, sample)
            if "loss" in row.name or "entropy" in row.name:  # class weights have no gradient
                for tensor in tensors_in(sample)[1:]:
                    tensor.requires_grad_(False)
            with flow.autocast("cpu"):
                found = run(row, flow, to_flow(sample, "cpu"), 1)
            with torch.autocast("cpu"):
                pending.append((row.name, found, run(row, torch, sample, 1), is_lowered))
    schedule.run_pending()
    for name, found, expected, is_lowered in pending:
        try:
            assert_matches(found, expected, 3e-2 * is_lowered)
        except AssertionError as error:
            error.add_note(name)
            raise


@pytest.mark.parametrize("dtype", [flow.float16, flow.bfloat16])
def test_it_equals_casts_by_hand(device, dtype):
    x, layer = flow.randn(5, 8, device=device), nn.Linear(8, 4).to(device)
    with flow.autocast(device, dtype):
        found = layer(x)
    expected = F.linear(x.to(dtype), layer.weight.to(dtype), layer.bias.to(dtype))
    gradients = [flow.autograd.grad(y.float().square().sum(), layer.weight)[0] for y in (found, expected)]
    assert found.dtype is dtype and found.tolist() == expected.tolist()
    assert gradients[0].dtype is flow.float32 and gradients[0].tolist() == gradients[1].tolist()
    assert found.grad_fn.next_functions[1][0].is_leaf  # no node for the cast


def test_float32_ops_keep_what_float16_would_lose():
    x = flow.full((4,), 30000.0, dtype=flow.float16, device="cuda")
    with flow.cuda.amp.autocast():
        assert (x.sum().item(), (x**2)[0].item()) == (120000, 9e8)
        assert x.sum(dtype=flow.float16).item() == flow.inf


def test_mixed_operands_go_to_the_widest():
    half, full = flow.ones(3, device="cuda").half(), flow.ones(3, device="cuda")
    with flow.autocast("cuda"):
        assert (half.dot(full).dtype, half.dot(half).dtype) == (flow.float32, flow.float16)


def test_what_is_left_alone():
    x = flow.full((2, 2), 1.001)
    exact = (x @ x).tolist()
    with flow.autocast("cpu"):
        assert (x.double() @ x.double()).dtype is flow.float64
        assert (x.long() @ x.long()).dtype is flow.int64
        assert (x.cuda() @ x.cuda()).dtype is flow.float32
        assert flow.zeros(2, 2).addmm_(x, x).tolist() == exact
        assert flow.mm(x, x, out=flow.empty(2, 2)).tolist() == exact
        assert (x @ x).tolist() == [[2, 2], [2, 2]]


def test_binary_cross_entropy_is_refused_on_a_gpu():
    p = flow.rand(3, device="cuda")
    with flow.autocast("cuda"), pytest.raises(RuntimeError, match="BCEWithLogitsLoss"):
        F.binary_cross_entropy(p, p)


def test_blocks_nest_as_in_pytorch():
    def states(library):
        def note():
            x = library.ones(2, 2)
            seen.append((library.is_autocast_enabled("cpu"), dtypes_in(x @ x)))
            seen.append(str(library.get_autocast_dtype("cpu")).rpartition(".")[2])

        seen = []
        with library.autocast("cpu", dtype=library.float16):
            note()
            with library.autocast("cpu", enabled=False):
                note()
                with library.amp.autocast("cpu"):
                    note()
            library.autocast("cpu", library.bfloat16)(note)()
            with library.autocast("cpu", library.float32):
                seen.append(library.is_autocast_enabled("cpu"))
            with contextlib.suppress(ZeroDivisionError), library.autocast("cpu", enabled=False):
                raise ZeroDivisionError
            note()
        note()
        return seen

    assert states(flow) == states(torch)


def test_each_thread_and_device_has_its_own_mode():
    seen = []
    with flow.autocast("cuda"):
        thread = threading.Thread(target=lambda: seen.append(flow.is_autocast_enabled()))
        thread.start()
        thread.join()
        assert (seen, flow.is_autocast_enabled(), flow.is_autocast_enabled("cpu")) == ([False], True, False)


def test_bad_arguments():
    with pytest.raises(RuntimeError, match="'tpu'"):
        flow.autocast("tpu")
    with pytest.raises(ValueError, match=r"device\.type"):
        flow.autocast(flow.device("cpu"))
    with pytest.raises(ValueError, match="float16 or bfloat16"):
        flow.autocast("cpu", flow.int8)


def test_backward_is_not_autocast():
    x, seen = flow.randn(3, 3, requires_grad=True), []
    x.register_hook(lambda grad: seen.append((grad @ grad).dtype))
    loss = (x @ x).sum()
    (expected,) = flow.autograd.grad(loss, x, retain_graph=True)
    with flow.autocast("cpu"):
        loss.backward()
        assert flow.is_autocast_enabled("cpu")
    assert seen == [flow.float32] * 2 and x.grad.tolist() == expected.tolist()


@pytest.mark.parametrize("cast_inputs", [None, torch.float32])
@pytest.mark.parametrize("enabled", [False, True])
def test_custom_functions_follow_pytorch(cast_inputs, enabled):
    def observed(library, cast_inputs):
        class Product(library.autograd.Function):
            @staticmethod
            @library.amp.custom_fwd(device_type="cpu", cast_inputs=cast_inputs)
            def forward(ctx, a):
                ctx.save_for_backward(a)
                seen.extend([*dtypes_in(a), library.is_autocast_enabled("cpu")])
                return a @ a

            @staticmethod
            @library.amp.custom_bwd(device_type="cpu")
            def backward(ctx, grad):
                seen.append(library.is_autocast_enabled("cpu"))
                return grad @ ctx.saved_tensors[0]

        seen, x = [], library.ones(2, 2, dtype=library.float16, requires_grad=True)
        with library.autocast("cpu", enabled=enabled):
            y = Product.apply(x)
        y.sum().backward()
        return seen, dtypes_in([y, x.grad]), x.grad.tolist()

    assert observed(flow, cast_inputs and flow_dtype(cast_inputs)) == observed(torch, cast_inputs)


def test_a_compiled_module_follows_the_mode():
    layer, x = flow.oneflow_compile(nn.Linear(3, 3)), flow.ones(2, 3)
    for enabled in [False] * 3 + [True] * 3 + [False]:
        with flow.autocast("cpu", enabled=enabled):
            assert layer(x).dtype is (flow.bfloat16 if enabled else flow.float32)
