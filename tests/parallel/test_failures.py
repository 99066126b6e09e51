"""However a rank goes wrong, the job ends soon, says why, and leaves nothing behind."""

import signal
import sys

import psutil
import pytest

# Each rank first notes its process and starts a child, so that the test can look for survivors.
PRELUDE = """
import subprocess
child = subprocess.Popen(["sleep", "600"])
open(f"pids{os.environ['RANK']}", "w").write(f"{os.getpid()} {child.pid}")
"""
CONNECTED = "rank = flow.env.get_rank(); x = flow.ones(4); flow.comm.all_reduce(x); x.tolist()\n"
LONG = "time.sleep(600)"


def survivors(folder):
    processes = []
    for pid in (int(pid) for path in folder.glob("pids*") for pid in path.read_text().split()):
        if psutil.pid_exists(pid):
            processes.append(psutil.Process(pid))
    alive = psutil.wait_procs(processes, timeout=0.5)[1]
    return [each for each in alive if each.status() != psutil.STATUS_ZOMBIE]


def either(culprit, fault, others):
    return f"if int(os.environ['RANK']) == {culprit}:\n    {fault}\nelse:\n    {others}\n"


CASES = {
    "killed": (
        CONNECTED + either(1, "os.kill(os.getpid(), 9)", "flow.comm.recv(1)"),
        "rank 1 was killed by SIGKILL",
        137,
    ),
    "raises while the other computes": (
        CONNECTED + either(0, "log = open('log', 'w'); log.write('kept'); 1 / 0", LONG),
        "rank 0 raised ZeroDivisionError",
        1,
    ),
    "exits with a status": (CONNECTED + either(1, "sys.exit(3)", LONG), "rank 1 exited with status 3", 3),
    "exits early": (
        CONNECTED + either(0, "pass", "flow.comm.all_reduce(x); x.tolist()"),
        "rank 0 exited while rank 1 waits for it in all_reduce(float32[4] on cpu, sum)",
        1,
    ),
    "vanishes before joining": (
        either(1, "os._exit(0)", "flow.comm.recv(1)"),
        "rank 1 exited before it joined",
        1,
    ),
    "never receives": (
        either(1, "pass", "flow.comm.send(flow.ones(2), 1)"),
        "rank 1 exited while rank 0 waits for it in send(float32[2]) to rank 1",
        1,
    ),
    "never sends": (
        CONNECTED + "flow.distributed.set_timeout(1)\n" + either(1, LONG, "flow.comm.recv(1)"),
        "rank 0 timed out after 1 s in recv from rank 1, waiting for rank 1",
        1,
    ),
    "calls something else": (
        CONNECTED + either(1, "flow.comm.all_reduce(flow.ones(5))", "flow.comm.barrier()"),
        "calls all_reduce(float32[5] on cpu, sum)",
        1,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_job_ends(run_ranks, tmp_path, case):
    script, message, status = CASES[case]
    done = run_ranks(PRELUDE + script, 2, check=False, timeout=90)
    assert message in done.stderr
    assert done.returncode == status
    assert not survivors(tmp_path)
    assert "'kept'" not in script or (tmp_path / "log").read_text() == "kept"


def test_a_timeout_names_only_the_rank_that_is_missing(run_ranks):
    script = CONNECTED + "os.environ['JFLOW_TIMEOUT'] = '3'\n" + either(1, LONG, "flow.comm.all_reduce(x)")
    done = run_ranks(script, 3, check=False, timeout=90)
    assert "timed out after 3 s in all_reduce(float32[4] on cpu, sum), waiting for rank 1." in done.stderr
    assert done.returncode


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_stopping_the_launcher_stops_the_ranks(run_ranks, tmp_path, number):
    script = f"""{PRELUDE}
import signal
def save(*_):
    time.sleep(0.5)
    open("checkpoint", "w").close()
    sys.exit()
{CONNECTED}
if rank == 0:
    signal.signal(signal.SIGTERM, save)
flow.comm.barrier()
print("ready")
{LONG}
"""
    launcher = run_ranks.start(*run_ranks.launcher(2), run_ranks.script(script))
    assert any("ready" in line for line in launcher.stdout)
    launcher.send_signal(number)
    assert run_ranks.finish(launcher, 60).returncode
    assert not survivors(tmp_path)
    assert (tmp_path / "checkpoint").exists() == (number == signal.SIGTERM)


@pytest.mark.parametrize("culprit", [0, 1])
def test_without_a_launcher_the_ranks_watch_each_other(run_ranks, free_port, culprit):
    path = run_ranks.script(CONNECTED + either(culprit, "os.kill(os.getpid(), 9)", LONG))
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port)}
    processes = [run_ranks.start(sys.executable, path, env=job | {"RANK": rank}) for rank in "01"]
    survivor = [run_ranks.finish(process, 90) for process in processes][1 - culprit]
    assert survivor.returncode and f"stops, because rank {culprit}" in survivor.stderr
