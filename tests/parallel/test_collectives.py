import os

import jax
import numpy as np
import pytest

import jflow as flow


def every_collective(device):
    """Runs on any number of ranks. Each knows what all the others pass."""
    comm, dist = flow.comm, flow.distributed
    rank, size = flow.env.get_rank(), flow.env.get_world_size()
    last = size - 1
    data = np.random.default_rng(0).integers(1, 6, (size, size, 2, 3))

    def own(array=data[:, 0], dtype=flow.float32):
        return flow.tensor(array[rank], device=device).to(dtype)

    def blanks():
        return [flow.zeros(2, 3, device=device) for _ in range(size)]

    def same(found, expected):
        found = flow.stack(found) if isinstance(found, list) else found
        assert found.device is flow.device(device)
        np.testing.assert_allclose(found.to(flow.complex128).numpy(), expected, rtol=1e-6)

    comm.all_reduce(x := own())
    same(x, data[:, 0].sum(0))
    comm.reduce(x := own(), last)
    same(x, data[:, 0].sum(0) if rank == last else data[rank, 0])
    comm.broadcast(x := own(), last)
    same(x, data[last, 0])
    comm.all_gather(found := list(old := blanks()), own())
    same(found, data[:, 0])
    same(old, 0)
    dist.all_gather(list(old), own())
    same(old, data[:, 0])
    comm.gather(own(), found := blanks() if rank == last else None, last)
    dist.gather(own(), list(old := blanks()) if rank == last else None, last)
    if rank == last:
        same(found, data[:, 0])
        same(old, data[:, 0])
    comm.scatter(x := blanks()[0], list(own(data)) if rank == last else None, last)
    same(x, data[last, rank])
    comm.all_to_all(found := blanks(), list(own(data)))
    same(found, data[:, rank])
    dist.all_to_all_single(x := flow.cat(blanks()), own(data).flatten(0, 1))
    same(x, data[:, rank].reshape(-1, 3))
    comm.reduce_scatter(x := blanks()[0], list(own(data)))
    same(x, data[:, rank].sum(0))
    dist.reduce_scatter_tensor(x, own(data).flatten(0, 1), dist.ReduceOp.MAX)
    same(x, data[:, rank].max(0))
    dist.all_gather_into_tensor(x := flow.cat(blanks()), own(), async_op=True).wait()
    same(x, data[:, 0].reshape(-1, 3))
    dist.barrier()
    with pytest.raises(RuntimeError, match="sent float32"):
        comm.all_to_all(blanks(), [flow.ones(1, device=device)] * size)

    whole = own().requires_grad_()
    comm.all_reduce(whole[:, 1])
    same(whole[:, 1], data[:, 0, :, 1].sum(0))
    same(whole[:, 0], data[rank, 0, :, 0])
    assert whole.is_leaf and whole.requires_grad
    comm.all_reduce(x := flow.tensor(2**40 + rank, device=device))
    assert x.shape == () and x.item() == sum(range(2**40, 2**40 + size))
    comm.all_gather(found := [None] * size, flow.ones(0, 2, device=device))
    assert [each.shape for each in found] == [(0, 2)] * size

    uneven = [flow.zeros(each, device=device) for each in range(size)]
    dist.all_gather(uneven, flow.full((rank,), float(rank), device=device))
    assert [each.tolist() for each in uneven] == [[each] * each for each in range(size)]
    x, mine = (
        flow.zeros(size * rank, device=device),
        flow.full((sum(range(size)),), 1.0 * rank, device=device),
    )
    dist.all_to_all_single(x, mine, [rank] * size, list(range(size)))
    same(x, np.repeat(range(size), rank))

    ops = {"AVG": np.mean, "PRODUCT": np.prod, "MIN": np.min, "MAX": np.max}
    bitwise = {"BAND": np.bitwise_and.reduce, "BOR": np.bitwise_or.reduce, "BXOR": np.bitwise_xor.reduce}
    for name, reference in (ops | bitwise).items():
        dist.all_reduce(x := own(dtype=flow.float32 if name in ops else flow.int64), dist.ReduceOp[name])
        same(x, reference(data[:, 0], 0))
    for op in ("min", "max"):
        dist.all_reduce(x := flow.tensor(np.where(np.eye(size), np.nan, 1)[rank], device=device), op)
        assert x.isnan().all()
    for dtype in (flow.bfloat16, flow.float16, flow.float64, flow.int8, flow.int16, flow.cfloat, flow.bool):
        comm.all_reduce(x := own(dtype=dtype))
        same(x, 1 if dtype is flow.bool else data[:, 0].sum(0))
        bits = np.random.default_rng(1).integers(0, 2 if dtype is flow.bool else 256, (size, 4096), np.uint8)
        comm.all_gather(found := [None] * size, x := flow.tensor(bits[rank].view(dtype.numpy), dtype, device))
        comm.broadcast(x, last)
        assert x._fetch().tobytes() == found[last]._fetch().tobytes() == bits[last].tobytes(), dtype

    dist.all_gather_object(found := [None] * size, {"rank": rank})
    assert found == [{"rank": each} for each in range(size)]
    dist.broadcast_object_list(found := [rank, "x" * 5000 * rank], last)
    assert found == [last, "x" * 5000 * last]
    dist.gather_object(-rank, found := [None] * size if rank == 0 else None)
    assert rank or found == [-each for each in range(size)]
    dist.scatter_object_list(found := [None], list("abcd"[:size]) if rank == 0 else None)
    assert found == ["abcd"[rank]]


def test_one_process_needs_no_job(device):
    every_collective(device)
    assert not jax.distributed.is_initialized()


@pytest.mark.parametrize("size", [2, 3])
def test_every_collective(run_ranks, size):
    run_ranks(every_collective, size, "cuda" if size == 2 else "cpu")


def test_groups_handles_and_large_tensors(run_ranks):
    def work():
        dist = flow.distributed
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        assert dist.is_initialized() and dist.get_world_size(dist.group.WORLD) == 4
        for members in ([0, 2], [3, 1], [1, 2, 3]):
            group, x = dist.new_group(members), flow.tensor([1.0 * rank], device="cuda")
            dist.all_reduce(x, group=group)
            assert x.item() == (sum(members) if rank in members else rank)
            dist.broadcast(x := flow.tensor([rank]), group=group, group_src=1)
            assert x.item() == (sorted(members)[1] if rank in members else rank)
            assert dist.get_rank(group) == (sorted(members).index(rank) if rank in members else -1)

        first, second, tagged = flow.zeros(1), flow.zeros(1), flow.zeros(1)
        after, before = (rank + 1) % 4, (rank - 1) % 4
        receipts = [dist.irecv(first, before), dist.irecv(tagged, before, tag=5)]
        sends = [(0, 10.0), (0, 20.0), (5, 30.0)]
        dist.batch_isend_irecv(
            [dist.P2POp(dist.isend, flow.tensor([n + rank]), after, tag=t) for t, n in sends]
        )
        receipts[1].wait()
        assert dist.recv(second, before) == before and receipts[0].is_completed()
        assert [first.item(), second.item(), tagged.item()] == [10 + before, 20 + before, 30 + before]

        # Groups keep their messages apart, even if they have the same members.
        groups = [None, dist.new_group(), dist.new_group()]
        for at, group in enumerate(groups):
            dist.send(flow.tensor([float(at)]), after, group)
            dist.send_object_list([at], after, group)
            if rank == 0:
                dist.scatter(first, [flow.tensor([at + 5.0])] * 4, 0, group)
        for at, group in reversed(list(enumerate(groups))):
            dist.recv(first, before, group)
            dist.recv_object_list(objects := [None], before, group)
            assert [first.item()] == objects == [at]
            if rank != 0:
                dist.scatter(first, None, 0, group)
                assert first.item() == at + 5

        # No receive overtakes an earlier irecv, and a replay does not either.
        @flow.oneflow_compile
        def receive():
            os.write(note, b".")
            receipt = dist.irecv(posted := flow.zeros(1), before)
            plain = flow.comm.recv(before, out=flow.zeros(1))
            receipt.wait()
            return flow.cat([posted, plain])

        recordings, note = os.pipe()
        for turn in range(6):
            for n in range(4):
                flow.comm.send(flow.tensor([4.0 * turn + n]), after)
            receipt = dist.irecv(first, before)
            rest = [*receive().tolist(), flow.comm.recv(before).item()]
            assert receipt.wait() and [first.item(), *rest] == [4 * turn + n for n in range(4)]
        assert len(os.read(recordings, 9)) < 6

        # A small collective must not overtake a large one whose input is still being computed.
        pair = dist.new_group([rank % 2, rank % 2 + 2])
        for turn in range(3):
            slow, quick = flow.ones(600, 600), flow.tensor([turn])
            slow = slow @ slow @ slow if rank < 2 else slow
            dist.all_reduce(slow, group=pair)
            dist.all_reduce(quick, group=pair)
            assert (quick.item(), slow[0, 0].item()) == (2 * turn, 360001)

        if rank % 2:
            x, earlier = flow.ones(2**23 + 1), []
            for _ in range(4):
                dist.all_reduce(x, group=pair)
                earlier = earlier or [x.jax()]
            assert x.min().item() == x.max().item() == 16 and (earlier[0] == 2).all()
        dist.destroy_process_group()
        assert not dist.is_initialized()

    run_ranks(work, 4)


def test_bad_arguments():
    dist, x = flow.distributed, flow.ones(2)
    for error, text, call in [
        (ValueError, "op must be", lambda: dist.all_reduce(x, "mean")),
        (RuntimeError, "band cannot reduce", lambda: dist.all_reduce(x, dist.ReduceOp.BAND)),
        (ValueError, "src must be", lambda: flow.comm.broadcast(x, 1)),
        (ValueError, "an item for each of 1 ranks", lambda: flow.comm.all_gather([x, x], x)),
        (RuntimeError, "cannot be made of", lambda: flow.comm.all_gather_into_tensor(flow.ones(3), x)),
        (ValueError, "each only once", lambda: dist.new_group([0, 0])),
        (ValueError, "unknown backend", lambda: dist.init_process_group("mpi")),
        (ValueError, "init_method", lambda: dist.init_process_group(init_method="file:///nowhere")),
        (ValueError, "needs this process's rank", lambda: dist.init_process_group(world_size=2)),
        (TypeError, "new_group", lambda: dist.all_reduce(x, group=[0])),
    ]:
        with pytest.raises(error, match=text):
            call()
