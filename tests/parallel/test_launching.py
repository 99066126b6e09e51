"""The ways to start a job."""

import importlib.util
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest

import jflow as flow
from jflow.distributed import launch
from jflow.engine import lifeline, membership, ranks

EXAMPLE = Path(__file__).parents[2] / "examples" / "send_recv.py"


def assert_example_ran(*jobs, size=2, card=1):
    assert not any(job.returncode for job in jobs), [job.stderr for job in jobs]
    output, total = "".join(job.stdout for job in jobs), sum(range(size))
    assert f"rank {size - 1} got [1, 2], jflow.int64, on cuda:{card}" in output
    assert output.count(f"the ring gives {total}, and all_reduce {total}") == size


def test_the_example(run_ranks):
    assert_example_ran(run_ranks(EXAMPLE, 2))


def test_real_cards(run_ranks):
    """NCCL refuses ranks that share a card. With one, only messages that fit in a packet can be tried."""
    if flow.device("cuda").jax.platform != "gpu":
        pytest.skip("needs a GPU")
    real = {"JAX_PLATFORMS": "cuda,cpu", "JFLOW_VIRTUAL_DEVICES": ""}

    def work(size):
        rank = flow.env.get_rank()
        flow.comm.send(flow.arange(size, device="cuda") + rank, 1 - rank)
        got = flow.comm.recv(1 - rank)
        assert got.device.index == rank and got.device.jax.platform == "gpu"
        assert (got + rank).tolist() == list(range(1, size + 1))

    several = flow.cuda.device_count() > 1
    run_ranks(work, 2, 100_000 if several else 2, env=real)
    if several:
        assert_example_ran(run_ranks(EXAMPLE, 2, env=real))


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="torchrun comes with PyTorch")
def test_torchrun(run_ranks, free_port):
    flags = "--nproc_per_node", 2, "--master_addr", "127.0.0.1", "--master_port", free_port
    process = run_ranks.start(sys.executable, "-m", "torch.distributed.run", *flags, EXAMPLE)
    assert_example_ran(run_ranks.finish(process))


def test_slurm(run_ranks, free_port):
    step = {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_NODES": "1", "SLURM_STEP_NODELIST": "localhost"}
    tasks = [step | {"SLURM_PROCID": n, "SLURM_LOCALID": n, "MASTER_PORT": str(free_port)} for n in "10"]
    processes = [run_ranks.start(sys.executable, EXAMPLE, env=task) for task in tasks]
    assert_example_ran(*map(run_ranks.finish, processes))


def test_rank_0_may_finish_before_the_others_come(run_ranks, free_port):
    path = run_ranks.script("""
    if os.environ["RANK"] == "0":
        flow.env.get_rank()
    else:
        time.sleep(1)
        assert flow.ones(2, device="cuda").sum().item() == 2
    """)
    job = {"WORLD_SIZE": "2", "MASTER_PORT": str(free_port)}
    processes = [run_ranks.start(sys.executable, path, env=job | {"RANK": rank}) for rank in "01"]
    for done in map(run_ranks.finish, processes):
        assert done.returncode == 0, done.stderr


def test_spawn(run_ranks):
    script = """
    def work(rank, base):
        flow.comm.all_reduce(total := flow.tensor(base + rank))
        return flow.env.get_rank(), total

    def fail():
        if flow.env.get_rank() == 1:
            raise KeyError("no such thing")
        flow.comm.barrier()

    if __name__ == "__main__":
        results = flow.parallel.spawn(work, 2, args=(10,))
        assert [(rank, total.item()) for rank, total in results] == [(0, 21), (1, 21)]
        with pytest.raises(flow.parallel.RankFailedError, match="rank 1 raised KeyError: 'no such thing'"):
            flow.parallel.spawn(fail, 2)
        assert "RANK" not in os.environ and flow.env.get_world_size() == 1
    """
    done = run_ranks.finish(run_ranks.start(sys.executable, run_ranks.script(script)))
    assert done.returncode == 0, done.stderr


def test_init_process_group_needs_no_variables(run_ranks, free_port):
    path = run_ranks.script(f"""
    rank = int(sys.argv[1])
    flow.distributed.init_process_group("nccl", "tcp://127.0.0.1:{free_port}", rank=rank, world_size=2)
    flow.distributed.all_reduce(x := flow.ones(1, device="cuda"))
    assert (x.item(), x.device.index, flow.env.get_rank()) == (2, rank, rank)
    """)
    for done in map(run_ranks.finish, [run_ranks.start(sys.executable, path, rank) for rank in (0, 1)]):
        assert done.returncode == 0, done.stderr


def test_what_a_rank_starts(run_ranks):
    """Rank 0 only imports jflow, and finishes long before the others."""

    def work():
        import subprocess
        import threading

        import jax

        assert threading.active_count() == 1 and not jax.distributed.is_initialized()
        if os.environ["RANK"] == "0":
            return
        rank = flow.env.get_rank()
        flow.comm.send(flow.ones(5000, device="cuda"), 3 - rank)
        assert flow.comm.recv(3 - rank).sum().item() == 5000
        if rank == 1:  # a worker of the rank's inherits its variables, and must not join in its place
            code = "import jflow as f; print(f.env.get_rank(), (f.ones(2, device='cuda') * 2).sum().item())"
            assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1 4.0\n"

    run_ranks(work, 3)


def test_a_peer_may_first_call_after_gloo_would_have_given_up(run_ranks):
    def work():
        rank = flow.env.get_rank()
        time.sleep(33 if rank == 0 else 0)
        if rank == 1:
            flow.comm.send(flow.tensor(1), 0)
            flow.comm.all_reduce(flow.ones(1), group=flow.distributed.new_group([0, 1]))
        elif rank == 2:
            assert flow.comm.recv(0).item() == 1
        else:
            flow.comm.send(flow.comm.recv(1), 2)
            flow.comm.all_reduce(flow.ones(1), group=flow.distributed.new_group([0, 1]))

    run_ranks(work, 3)


def test_flags_and_variables(run_ranks, tmp_path):
    names = "$RANK $LOCAL_RANK $WORLD_SIZE $MASTER_ADDR $MASTER_PORT $1"
    flags = "--master-port", 1234, "--redirect_stdout_and_stderr", "--logdir", "out", "--no_python"
    command = *run_ranks.launcher(2, *flags), "sh", "-c", f"echo {names}; echo oh >&2", "sh", "--nnodes"
    assert run_ranks.finish(run_ranks.start(*command)).returncode == 0
    assert (tmp_path / "out/local_rank_1/stdout").read_text() == "1 1 2 127.0.0.1 1234 --nnodes\n"
    assert (tmp_path / "out/local_rank_0/stderr").read_text() == "oh\n"


@pytest.mark.parametrize("flags", [["--nproc_per_node=0"], ["--node_rank=1"], ["-m", "--no_python"]])
def test_bad_flags(flags):
    with pytest.raises(SystemExit, match="2"):
        launch.main([*flags, "script.py"])


def test_identities():
    batch = {"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_JOB_ID": "7"}
    assert ranks.from_variables(batch).size == 1
    step = batch | {"SLURM_PROCID": "5", "SLURM_LOCALID": "1", "SLURM_STEP_NUM_NODES": "2"}
    me = ranks.from_variables(step | {"SLURM_STEP_NODELIST": "r[1-2]gpu[03,07-09],cpu1"})
    assert me[:5] == (5, 8, 1, 2, "r1gpu03")
    one_machine = {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "node.invalid"}
    assert ranks.from_variables(step | one_machine)[:5] == (1, 2, 1, 1, "127.0.0.1")
    with pytest.raises(ValueError, match="less than WORLD_SIZE"):
        ranks.from_variables({"RANK": "2", "WORLD_SIZE": "2"})


def test_jax_is_told_everything_so_that_it_detects_no_cluster():
    dog = mock.Mock(me=ranks.Identity(1, 2, 1), coordinator="127.0.0.1:1")
    with (
        mock.patch("jax.distributed.initialize") as initialize,
        mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="4,5"),
    ):
        membership._initialize(dog, "127.0.0.1")
    options = initialize.call_args.kwargs
    assert options["cluster_detection_method"] == "deactivate" and options["local_device_ids"] == [1]


def test_a_job_does_not_go_on_if_gloo_cannot_be_told_its_address():
    with pytest.raises(RuntimeError, match="did not start Gloo"), membership._gloo_on("127.0.0.1"):
        pass


@pytest.mark.parametrize(
    ("host", "address", "interface"),
    [
        ("node", "10.77.0.1", "10.77.0.1"),
        ("localhost", "127.0.0.1", "127.0.0.1"),
        ("node", "127.0.1.1", "0.0.0.0"),
    ],
)
def test_the_hub_listens_where_its_name_leads(host, address, interface):
    with mock.patch("socket.gethostbyname", return_value=address):
        assert lifeline._interface_for(host) == interface


def test_the_hub_admits_only_its_token_and_an_open_one_closes_once_all_have_come(monkeypatch):
    monkeypatch.setattr(lifeline, "_EVERYWHERE", ranks.LOOPBACK)
    hub, answers = lifeline.Hub(ranks.LOOPBACK, 0, 1, "secret"), []
    for token in ({}, {"token": "güess"}, {"token": "secret"}):
        line = lifeline.Line.to(ranks.LOOPBACK, hub.port)
        line.connection.settimeout(20)
        line.tell(kind="hello", rank=0, size=1, **token)
        answers.append(next(iter(line)))
        line.close()
    assert all("another JFLOW_TOKEN" in answer["reason"] for answer in answers[:2])
    assert answers[2] == {"kind": "hello", "rank": 0, "size": 1}
    assert hub._server.fileno() == -1
    hub.close()


@pytest.fixture
def hosts():
    """Two network namespaces, joined by a cable and to nothing else. Each gives a prefix for commands."""
    if not all(map(shutil.which, ("ip", "unshare", "hostname"))):
        pytest.skip("network namespaces need the programs ip, unshare and hostname")
    names = [f"jflow-{os.getpid()}-{node}" for node in (0, 1)]
    steps = [f"netns add {name}" for name in names]
    steps.append(f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}")
    for node, name in enumerate(names):
        steps += [f"-n {name} addr add 10.77.0.{node + 1}/24 dev cable"]
        steps += [f"-n {name} link set {link} up" for link in ("cable", "lo")]
    try:
        for step in [*steps, f"netns exec {names[0]} unshare --uts true"]:
            done = subprocess.run(["ip", *step.split()], capture_output=True, text=True)
            if done.returncode:
                pytest.skip(f"network namespaces cannot be made here: {done.stderr.strip()}")
        yield [("ip", "netns", "exec", name) for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


LISTENERS = """
import psutil
flow.comm.send(flow.ones(5000, device="cuda"), 1 - flow.env.get_rank())
flow.comm.all_reduce(flow.comm.recv(1 - flow.env.get_rank()))
launcher = psutil.Process().parent()
sockets = [each for process in (launcher, *launcher.children()) for each in process.net_connections()]
listening = [each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == "LISTEN"]
assert len(os.environ["JFLOW_TOKEN"]) == 32
assert len(listening) >= 4 and set(listening) == {"127.0.0.1"}, listening
"""


def test_one_machine_listens_on_loopback_only(run_ranks):
    run_ranks(LISTENERS, 2)


def test_even_if_its_name_stands_for_another_address(run_ranks, hosts):
    renamed = "unshare", "--uts", "sh", "-c", 'hostname 10.77.0.1 && exec "$@"', "sh"
    command = *hosts[0], *renamed, *run_ranks.launcher(2), run_ranks.script(LISTENERS)
    done = run_ranks.finish(run_ranks.start(*command))
    assert done.returncode == 0, done.stderr


def on_two_hosts(run_ranks, hosts, per_node, path):
    flags = "--nnodes", 2, "--master_addr", "10.77.0.1", "--node_rank"
    launchers = [run_ranks.start(*hosts[n], *run_ranks.launcher(per_node, *flags, n), path) for n in (1, 0)]
    return [run_ranks.finish(launcher, 120) for launcher in launchers]


def test_two_hosts(run_ranks, hosts):
    path = run_ranks.script(f"{EXAMPLE.read_text()}\nassert flow.env.get_node_size() == 2")
    assert_example_ran(*on_two_hosts(run_ranks, hosts, 2, path), size=4)


def test_a_failure_on_one_host_ends_the_other(run_ranks, hosts):
    path = run_ranks.script("assert os.environ['RANK'] == '0'\nflow.comm.barrier()")
    for done in on_two_hosts(run_ranks, hosts, 1, path):
        assert done.returncode and "rank 1 raised AssertionError" in done.stderr
