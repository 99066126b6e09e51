"""Sharing memory with JAX, and through DLPack with NumPy and PyTorch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import jflow as flow
from jflow.utils.dlpack import from_dlpack, to_dlpack
from tests.op_table.exchange import flow_dtype

DTYPES = [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float64, torch.complex64]
SHAPES = [(), (0, 2), (2, 3)]
donating = jax.jit(lambda x: x + 100, donate_argnums=0)


def is_real_gpu(device):
    return flow.device(device).jax.platform == "gpu"


def pending(device):
    return flow.zeros(3, device=device).softmax(0).ceil()


@pytest.mark.parametrize("dtype", DTYPES)
def test_jax_arrays_go_both_ways_with_x64_off(dtype, device):
    for shape in SHAPES:
        data = np.full(shape, 2**40 + 1 if dtype.itemsize == 8 else 1).astype(flow_dtype(dtype).numpy)
        array = flow.tensor(data, device=device).jax()
        back = flow.from_jax(array)
        assert (array.dtype, array.devices()) == (data.dtype, {flow.device(device).jax})
        assert (back.device, back.dtype, back.shape) == (flow.device(device), flow_dtype(dtype), shape)
        assert back.tolist() == np.asarray(array).tolist() == data.tolist()


def test_neither_way_copies(device):
    if device == "cuda" and not is_real_gpu(device):
        pytest.skip("DLPack has no name for a virtual GPU")
    x = pending(device)
    flow.synchronize()
    address = x._read().array.unsafe_buffer_pointer()
    back = flow.from_jax(x.jax())
    assert x.jax().unsafe_buffer_pointer() == back._read().array.unsafe_buffer_pointer() == address
    y = pending(device)
    flow.synchronize()
    address = y._read().array.unsafe_buffer_pointer()
    assert is_real_gpu(device) or np.from_dlpack(y).ctypes.data == address


def test_a_buffer_that_jax_holds_is_never_donated(device):
    given = jax.device_put(np.ones(2**18, "float32"), flow.device(device).jax)
    x = flow.from_jax(given)
    held = [given]
    for _ in range(3):
        x.add_(x.softmax(0).ceil())
        held.append(x.jax())
    assert [float(array[0]) for array in held] == [1, 2, 3, 4]


@pytest.mark.parametrize("dispose", [donating, lambda array: array.delete()], ids=["donated", "deleted"])
@pytest.mark.parametrize("lent", [True, False])
def test_a_tensor_outlives_what_jax_does_with_its_array(dispose, lent, device):
    x = pending(device) if lent else flow.from_jax(pending(device).jax() + 0)
    recorded = x.softmax(0).ceil() + x
    try:
        jax.block_until_ready(dispose(x.jax()))
    except jax.errors.JaxRuntimeError:  # a GPU may refuse to donate a buffer that has a view
        assert is_real_gpu(device)
    assert (x.tolist(), recorded.tolist(), x.jax().tolist()) == ([1] * 3, [2] * 3, [1] * 3)


def test_a_jax_array_does_not_follow_numpy_or_views():
    memory = np.arange(64, dtype="float32").reshape(8, 8)
    x = flow.from_numpy(memory)
    whole, part = x.jax(), x.t()[1, :3].jax()
    memory[:] = -1
    assert (whole[1, 0], part.tolist()) == (8, [1, 9, 17])
    y = flow.from_jax(whole)
    y.numpy()[:] = 0
    assert (whole[1, 0], y.sum().item()) == (8, 0)


def test_arrays_in_other_layouts_and_on_several_devices():
    transposed = jnp.from_dlpack(torch.arange(6.0).reshape(2, 3).t())
    assert flow.from_jax(transposed).cumsum(1).tolist() == [[0, 3], [1, 5], [2, 7]]
    mesh = jax.make_mesh((jax.device_count(),), ("i",))
    copies, parts = (jax.NamedSharding(mesh, jax.P(*axes)) for axes in ([], ["i"]))
    assert flow.from_jax(jax.device_put(jnp.ones(2), copies)).tolist() == [1, 1]
    if mesh.size > 1:
        with pytest.raises(RuntimeError, match="one device"):
            flow.from_jax(jax.device_put(jnp.ones(mesh.size), parts))


@pytest.mark.parametrize("export", [flow.Tensor.jax, to_dlpack])
def test_a_failed_result_is_not_handed_out(export, device):
    bad = pending(device).gather(0, flow.tensor([5], device=device))
    with pytest.raises(IndexError):
        export(bad)
    with pytest.raises(flow.runtime.LostTensorError):
        export(bad)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("capsule", [False, True])
def test_pytorch_shares_memory_both_ways(dtype, capsule):
    for shape in SHAPES:
        theirs, ours = torch.zeros(shape, dtype=dtype), flow.zeros(shape, dtype=flow_dtype(dtype))
        imported = from_dlpack(torch.utils.dlpack.to_dlpack(theirs) if capsule else theirs)
        exported = torch.from_dlpack(to_dlpack(ours) if capsule else ours)
        assert (imported.dtype, exported.dtype, imported.shape, exported.shape) == (
            ours.dtype,
            dtype,
            shape,
            shape,
        )
        for number, writers in [(1, (theirs, ours)), (0, (imported, exported))]:
            for writer in writers:
                writer.fill_(number)
            expected = torch.full(shape, number, dtype=dtype).tolist()
            assert [each.tolist() for each in (theirs, ours, imported, exported)] == [expected] * 4


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    st.permutations(range(3)),
    st.lists(st.builds(slice, st.integers(0, 2), st.none(), st.integers(1, 3)), max_size=3),
)
def test_strided_memory_is_shared(order, slices):
    theirs, ours = torch.arange(60).reshape(3, 4, 5), flow.arange(60).reshape(3, 4, 5).clone()
    from_dlpack(theirs.permute(order)[tuple(slices)]).neg_()
    np.from_dlpack(ours.permute(order)[tuple(slices)])[...] *= -1
    assert theirs.tolist() == ours.tolist() != torch.arange(60).reshape(3, 4, 5).tolist()


def their_device(device):
    if is_real_gpu(device) and not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    return "cuda" if is_real_gpu(device) else "cpu"


def finish(device):
    if is_real_gpu(device):
        torch.cuda.synchronize()


def test_a_write_by_the_consumer_reaches_later_work_and_no_earlier(device):
    their_device(device)
    weight = flow.ones(3, device=device, requires_grad=True)
    x = pending(device)
    array, taped = x.jax(), (x * weight).sum()
    theirs = torch.from_dlpack(x)
    recorded = x.softmax(0).ceil() * x
    theirs.fill_(7)
    finish(device)
    taped.backward()
    assert weight.grad.tolist() == recorded.tolist() == array.tolist() == [1] * 3
    assert x.tolist() == (x * weight).tolist() == torch.from_dlpack(x).tolist() == [7] * 3
    x[0] = 5
    assert x.tolist() == [5, 7, 7]
    assert theirs.tolist() == [5 if device == "cpu" else 7, 7, 7]


@pytest.mark.parametrize("transposed", [False, True])
def test_a_write_by_the_owner_reaches_later_work_and_no_earlier(transposed, device):
    theirs = torch.arange(6.0, device=their_device(device)).reshape(2, 3)
    theirs = theirs.t() if transposed else theirs
    x, before = from_dlpack(theirs), theirs.tolist()
    recorded = x.softmax(0).ceil() * x
    theirs.add_(1)
    assert x.device.type == theirs.device.type
    assert (recorded.tolist(), (x.softmax(0).ceil() * x).tolist()) == (before, theirs.tolist())


def test_a_gpu_read_waits_for_the_owners_stream():
    if not is_real_gpu("cuda"):
        pytest.skip("it needs a GPU")
    theirs = torch.zeros(2**20, device=their_device("cuda"), dtype=torch.int64)
    x = from_dlpack(theirs)
    torch.cuda._sleep(10**8)
    theirs.add_(2**40)
    assert x.sum().item() == 2**60
    assert torch.from_dlpack(x).data_ptr() == theirs.data_ptr()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("part", [slice(None), slice(1, None), slice(0), 2], ids=str)
def test_gpu_tensors_of_each_dtype_and_alignment(dtype, part):
    if not is_real_gpu("cuda"):
        pytest.skip("it needs a GPU")
    theirs = torch.arange(4, device=their_device("cuda")).to(dtype)[part]
    x = from_dlpack(theirs)
    back = torch.from_dlpack(x.clone())
    assert (back.dtype, back.device, back.tolist()) == (dtype, theirs.device, theirs.tolist())


def test_copies_on_request(device):
    their_device(device)
    memory = np.ones(2, "float32")
    copied, x = from_dlpack(memory, device=device, copy=True), pending(device)
    memory[:] = 0
    torch.from_dlpack(x.__dlpack__(copy=True)).zero_()
    finish(device)
    assert np.from_dlpack(x, device="cpu").tolist() == [1] * 3
    assert copied.device == x.device and copied.tolist() == [1, 1] and x.tolist() == [1] * 3
    assert torch.from_dlpack(x[1:]).tolist() == [1, 1]


def test_a_mistake_is_explained():
    frozen, capsule, gone = np.ones(2), to_dlpack(flow.ones(2)), jnp.ones(2) + 1
    frozen.flags.writeable = False
    from_dlpack(capsule)
    gone.delete()
    for mistake, error, message in [
        (lambda: from_dlpack(frozen).add_(1), RuntimeError, "read-only"),
        (lambda: from_dlpack(capsule), RuntimeError, "only once"),
        (lambda: from_dlpack([1.0]), TypeError, "not list"),
        (lambda: from_dlpack(frozen, device="cuda", copy=False), ValueError, "copy=False"),
        (lambda: flow.from_jax(frozen), TypeError, "jflow.tensor"),
        (lambda: flow.from_jax(gone), RuntimeError, "deleted"),
        (lambda: flow.from_jax(jnp.ones(2, "uint32")), TypeError, "uint32"),
        (lambda: jax.jit(flow.from_jax)(1.0), TypeError, "jflow.functional"),
    ]:
        with pytest.raises(error, match=message):
            mistake()
