import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jflow as flow


def test_between_two_ranks(run_ranks):
    def work():
        from jflow.core import dtypes
        from jflow.parallel import channels

        rank, send, recv = flow.env.get_rank(), flow.comm.send, flow.comm.recv

        x = flow.tensor([1, 2], device="cuda")
        if rank == 0:
            send(x, 1)
            send(x, 1, send_meta=False)
            assert send(x, 1) is None
        else:
            y = flow.zeros(2, dtype=flow.int64, device="cuda")
            named = {"shape": (2,), "dtype": flow.int64, "device": flow.device("cuda")}
            for got in (recv(0), recv(0, **named), recv(0, out=y)):
                assert (got.tolist(), got.dtype, str(got.device)) == ([1, 2], flow.int64, "cuda:1")
            assert got is y

        # Random bits hold NaNs with payloads, and denormals.
        random = np.random.default_rng(0)
        for device in ("cpu", "cuda"):
            for dtype in dtypes.ALL:
                for shape in [(), (0, 3), (3, 2), (70, 70)]:
                    bits = random.integers(
                        0, 2 if dtype is flow.bool else 256, (*shape, dtype.bytes), np.uint8
                    )
                    array = bits.view(dtype.numpy).reshape(shape)
                    if rank == 0:
                        send(flow.tensor(array, dtype=dtype, device=device), 1)
                    else:
                        got = recv(0)
                        assert (got.shape, got.dtype, got.device) == (shape, dtype, flow.device(device))
                        assert got._fetch().tobytes() == array.tobytes(), (dtype, device, shape)

        # Around the packet's capacity, the padding's limit, and the size from which buffers are reused.
        kept = []
        for turn, size in enumerate([4071, 4072, 4073, 2**17 - 1, 2**17 + 1, *[2**25 + 8] * 4]):
            array = np.full(size, turn, np.uint8)
            send(flow.tensor(array), 1 - rank)
            kept.append((recv(1 - rank), array))
            kept = kept[-2:]
            assert all(np.array_equal(got.numpy(), expected) for got, expected in kept)

        # A size that repeats is expected again, and anything may come instead.
        for surprise in (flow.tensor(3), flow.arange(3000), flow.arange(3000, device="cuda")):
            for sent in [*(flow.full((2000,), 1.0 * turn) for turn in range(4)), surprise]:
                send(sent, 1 - rank)
                assert recv(1 - rank).tolist() == sent.tolist()

        for device in ("cpu", "cuda"):
            # What is sent is the tensor as it was at the call, whatever happens to it before it leaves.
            source = np.arange(6000, dtype=np.float32).reshape(60, 100)
            if rank == 0:
                shared = source.copy()
                weight = (flow.tensor(source, device=device) + 0).requires_grad_()
                send(flow.from_numpy(shared), 1)
                send(weight, 1)
                send(weight.t()[::2], 1)
                shared[:] = -1
                weight.data.mul_(-1).sum().item()
                flow.comm.barrier()
            else:
                flow.comm.barrier()
                assert np.array_equal(recv(0).numpy(), source)
                assert np.array_equal((got := recv(0)).numpy(), source) and not got.requires_grad
                into = flow.zeros(60, 50, device=device)
                recv(0, out=into.t())
                assert np.array_equal(into.numpy(), source[:, ::2])

            for size in (3, 3000):
                wrong = [{"shape": (size + 1,)}, {"dtype": flow.int32}, {"out": flow.zeros(size, 1)}]
                for turn, expectation in enumerate([*wrong, None]):
                    if rank == 0:
                        send(flow.full((size,), float(turn), device=device), 1, send_meta=False)
                    elif expectation:
                        with pytest.raises(RuntimeError, match=rf"rank 0 sent float32\[{size}\]"):
                            recv(0, **expectation)
                    else:
                        assert recv(0, device="cpu").tolist() == [3.0] * size

            if rank == 0:
                bad = flow.ones(3, device=device, requires_grad=True)[flow.tensor([0, 7], device=device)]
                with pytest.raises(IndexError):
                    send(bad, 1)
                send(flow.tensor(5), 1)
            else:
                assert recv(0).item() == 5

        on_gpus = channels.gpu_program((0, 1), (70, 70), np.dtype("float32"))
        for program in (channels.host_program((0, 1), (channels.PACKET,), ((0, 1),)), on_gpus):
            assert "collective-permute" in program.executable.as_text()
        with pytest.raises(RuntimeError, match=f"this rank's card is cuda:{rank}"):
            flow.ones(1, device=f"cuda:{1 - rank}").sum().item()

    run_ranks(work, 2)


@pytest.mark.parametrize("size", [3, 4])
def test_rings_and_bystanders(run_ranks, size):
    def work():
        import warnings

        rank, size = flow.env.get_rank(), flow.env.get_world_size()
        send, recv = flow.comm.send, flow.comm.recv
        if rank == 0:
            send(flow.tensor(7), 2)
        elif rank == 2:
            assert recv(0).item() == 7

        after, before = (rank + 1) % size, (rank - 1) % size
        for device in ("cpu", "cuda"):
            lengths = [1, 100_000, 5, 2000] * 3
            for turn, length in enumerate(lengths):
                for peer in (after, before):
                    send(flow.full((length,), 100.0 * rank + turn, device=device), peer)
            total = flow.ones(2000, device=device)
            if rank % 2:
                flow.comm.all_reduce(total)
            for turn, length in enumerate(lengths):
                for peer in (before, after):
                    if turn == 4 and peer == before and not rank % 2:
                        flow.comm.all_reduce(total)
                    assert np.array_equal(recv(peer).numpy(), np.full(length, 100.0 * peer + turn))
            assert total[0].item() == size

        warnings.simplefilter("error", flow.compile.UncompiledWarning)

        @flow.oneflow_compile
        def step(x):
            send(x * 2, after)
            y = recv(before, x.shape, x.dtype, x.device) + 1
            flow.comm.barrier()
            flow.comm.all_reduce(y)
            return y

        for turn in range(5):
            y = step(flow.full((2000,), float(rank * turn), device="cuda"))
            assert y[-1].item() == turn * size * (size - 1) + size
        assert step.replayer.replays >= 2

    run_ranks(work, size)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 2), st.lists(st.integers(-9, 9), max_size=3)), max_size=6))
def test_a_rank_may_send_to_itself_and_each_tag_keeps_its_order(sent):
    for tag, numbers in sent:
        source = flow.tensor(numbers, dtype=flow.int64)
        flow.comm.send(source, 0, tag=tag)
        source.zero_()
    for tag, numbers in sorted(sent, key=lambda each: -each[0]):
        assert flow.comm.recv(0, tag=tag).tolist() == numbers


def test_a_message_to_oneself_is_a_copy(device):
    source = flow.ones(3, device=device) * 2
    flow.comm.send(source, 0)
    got = flow.comm.recv(0)
    assert source.add_(1).tolist() == [3, 3, 3]
    assert got.tolist() == [2, 2, 2] and got.device is source.device


def test_bad_arguments():
    with pytest.raises(RuntimeError, match="wait for itself"):
        flow.comm.recv(0)
    with pytest.raises(ValueError, match=r"dst must be one of the ranks \[0\], not 1"):
        flow.comm.send(flow.ones(1), 1)
    with pytest.raises(TypeError, match="expected a tensor"):
        flow.comm.send(np.ones(1), 0)
    with pytest.raises(ValueError, match="that of out"):
        flow.comm.recv(0, shape=(2,), out=flow.ones(3))
    with pytest.raises(ValueError, match="tag"):
        flow.comm.send(flow.ones(1), 0, tag=-1)
