import json
import os
import subprocess
import sys
import zipfile

import pytest

import jflow as flow
from jflow import nn
from jflow.compile import GraphFileError

PROGRAM = """
import json, sys
import jflow as flow
from jflow import nn
from jflow.engine import calls, variants

action, device, folder = sys.argv[1:]
flow.manual_seed(0)
layers = nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 2, 3, padding=1, bias=False), nn.Flatten()
net = nn.Sequential(*layers, nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3)).to(device)
optimizer = flow.optim.Adam(net.parameters())

def train(x, y):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(net(x), y)
    loss.backward()
    optimizer.step()
    return loss

model = flow.oneflow_compile(net)
step = flow.oneflow_compile(train, options={"graph_file": f"{folder}/step"})
if action == "load":
    model.load_graph(f"{folder}/model")
    variants.Variant.lower = None if device == "cpu" else variants.Variant.lower
data = [flow.randn(n, 4).to(device) for n in (2, 5)]
found = [step(data[1], flow.tensor([0, 1, 2, 0, 1]).to(device)).item() for _ in range(4)]
with flow.no_grad():
    found += [model.eval()(x).tolist() for x in data]
if action == "save":
    model.save_graph(f"{folder}/model")
compiled = [each.ops for each in flow.runtime.report().compiles if not each.loaded]
print(json.dumps({"found": found, "compiled": compiled}))
"""


def run(action, device, folder, cache=""):
    environment = os.environ | {"JFLOW_CACHE_DIR": str(cache)}
    command = [sys.executable, "-W", "error::RuntimeWarning", "-c", PROGRAM, action, device, str(folder)]
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def test_a_fresh_process_compiles_no_shape(tmp_path, device):
    saved, loaded = run("save", device, tmp_path), run("load", device, tmp_path)
    assert saved["compiled"]
    assert loaded == {"found": saved["found"], "compiled": []}


def test_programs_from_the_disk_cache_can_be_saved(tmp_path):
    run("warm", "cpu", tmp_path, tmp_path / "cache")
    (tmp_path / "step").unlink()
    saved = run("save", "cpu", tmp_path, tmp_path / "cache")
    assert saved == run("load", "cpu", tmp_path) and not saved["compiled"]


def network(width=3, activation=nn.ReLU):
    return flow.oneflow_compile(nn.Sequential(nn.Linear(2, width), activation()))


@pytest.fixture
def file(tmp_path):
    model = network()
    with flow.no_grad():
        model(flow.ones(2))
    model.save_graph(tmp_path / "graph")
    return tmp_path / "graph"


def rewrite(file, change):
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    header = json.loads(members["header.json"])
    change(header)
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in (members | {"header.json": json.dumps(header)}).items():
            archive.writestr(name, data)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: network(width=4),
            r"another model: 0.weight is float32\[3, 2\] in the file, and .*\[4, 2\] here",
        ),
        (lambda: network(activation=nn.Tanh), "another model: 1 is ReLU in the file, and 1 is Tanh here"),
        (lambda: network().cuda(), "another device: cpu:0 in the file, and cuda:0 here"),
    ],
)
def test_a_file_for_something_else_says_what_differs(file, make, message):
    with pytest.raises(GraphFileError, match=message):
        make().load_graph(file)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda header: header["versions"].update({"JAX version": "0.1"}),
            "another JAX version: 0.1 in the file",
        ),
        (lambda header: header["devices"]["cpu:0"].update(kind="abacus"), "another device: .*abacus"),
        (lambda header: header.update(format=99), "another file format: 99"),
    ],
)
def test_a_file_from_elsewhere_says_what_differs(file, change, message):
    rewrite(file, change)
    with pytest.raises(GraphFileError, match=message):
        network().load_graph(file)


def test_a_file_from_another_release_still_serves(tmp_path):
    saved = run("save", "cuda", tmp_path)

    def age(header):
        header["source"] = "other"
        for program in header["programs"]:
            del program["keys"]["calls"]

    rewrite(tmp_path / "model", age)
    rewrite(tmp_path / "step", age)
    assert run("load", "cuda", tmp_path) == {"found": saved["found"], "compiled": []}


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-40], lambda data: b"text", lambda data: data[:-900] + bytes(50) + data[-850:]],
)
def test_a_damaged_file_is_refused(file, damage):
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(GraphFileError, match="damaged, or is not a graph file"):
        network().load_graph(file)


def test_saving_again_keeps_the_shapes_that_were_loaded(file):
    model = network()
    model.load_graph(file, run_warmup=False)
    with flow.no_grad():
        model(flow.ones(7, 2))
    model.save_graph(file)
    with zipfile.ZipFile(file) as archive:
        assert len(json.loads(archive.read("header.json"))["programs"]) == 2


@pytest.mark.skipif(flow.cuda.device_count() < 2, reason="needs two devices")
def test_a_file_from_another_card_needs_the_device_named(tmp_path):
    first, second = network().cuda(0), network().cuda(1)
    first(flow.ones(2, device="cuda:0")).tolist()
    first.save_graph(tmp_path / "graph")
    with pytest.raises(GraphFileError, match="cuda:0 in the file, and cuda:1 here"):
        second.load_graph(tmp_path / "graph")
    with pytest.raises(GraphFileError, match="the model is on cuda:1"):
        second.load_graph(tmp_path / "graph", "cuda:0")
    second.load_graph(tmp_path / "graph", "cuda:1")
    second.load_state_dict(first.state_dict())
    assert second(flow.ones(2, device="cuda:1")).tolist() == first(flow.ones(2, device="cuda:0")).tolist()


def test_there_must_be_something_to_save_and_somewhere_to_put_it(tmp_path):
    with pytest.raises(RuntimeError, match="call it first"):
        network().save_graph(tmp_path / "graph")
    with pytest.raises(FileNotFoundError, match="not a folder"):
        flow.oneflow_compile(flow.sin, options={"graph_file": tmp_path / "no" / "graph"})(flow.ones(1))
    assert not list(tmp_path.iterdir())
