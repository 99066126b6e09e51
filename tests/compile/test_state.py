"""A replay is never stale: whatever changes between calls, the result is that of the uncompiled code."""

import argparse
import functools
import itertools
import random
import sys
import threading
import types
import weakref
from dataclasses import dataclass

import numpy as np
import pytest

import jflow as flow
from jflow import nn

SCALE = 1.0
TABLE = {}
settings = types.ModuleType("settings")


def helper(x):
    return x * SCALE


@dataclass(slots=True)
class Slotted:
    gain: float = 1.0


REFERENT = type("Referent", (), {})()


class Net(nn.Module):
    power = 1

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])
        self.norm, self.drop, self.act = nn.BatchNorm1d(4), nn.Dropout(0.5), nn.ReLU()
        self.register_buffer("shift", flow.zeros(4))
        self.plain, self.gains, self.slotted = flow.ones(4), {"out": [1.0]}, Slotted()
        self.config, self.array = argparse.Namespace(gain=1.0), np.ones(4, "float32")
        self.squash, self.referent = flow.sin, weakref.ref(REFERENT)

    def finish(self, x):
        x = self.squash(x) * getattr(settings, "extra", 1.0) * self.referent().gain
        return x * self.gains["out"][-1] * self.config.gain * self.slotted.gain * settings.gain

    def forward(self, x):
        for layer in self.layers:
            x = self.act(layer(x))
        x = self.drop(self.norm(x)) * self.plain + self.shift + flow.tensor(self.array, device=x.device)
        return self.finish(helper(x) ** self.power) * TABLE.get("gain", 1.0)


def merge_lora(net, _):
    with flow.no_grad():
        net.layers[0].weight += flow.randn(4, 1) @ flow.randn(1, 4)


def write_through_numpy(net, patch):
    patch.setitem(TABLE, "view", net.layers[0].weight.numpy())
    TABLE["view"][...] = 0.25


CHANGES = {
    "load_state_dict": lambda net, _: net.load_state_dict(Net().state_dict()),
    "lora merge": merge_lora,
    "weight.data": lambda net, _: setattr(net.layers[0].weight, "data", flow.ones(4, 4)),
    "new parameter": lambda net, _: setattr(net.layers[0], "weight", nn.Parameter(flow.ones(4, 4))),
    "tied weights": lambda net, _: setattr(net.layers[0], "weight", net.layers[1].weight),
    "no bias": lambda net, _: setattr(net.layers[0], "bias", None),
    "frozen": lambda net, _: net.requires_grad_(False),
    "buffer": lambda net, _: setattr(net, "shift", flow.ones(4)),
    "buffer's shape": lambda net, _: setattr(net, "shift", flow.ones(3, 1)),
    "buffer as a view": lambda net, _: setattr(net, "shift", flow.arange(9.0)[2:6]),
    "plain tensor": lambda net, _: net.plain.mul_(3),
    "numpy alias": write_through_numpy,
    "numpy array": lambda net, _: net.array.fill(2),
    "submodule": lambda net, _: setattr(net, "act", nn.Tanh()),
    "list item": lambda net, _: net.layers.__setitem__(1, nn.Identity()),
    "appended": lambda net, _: net.layers.append(nn.Linear(4, 4)),
    "layer's setting": lambda net, _: setattr(net.drop, "p", 0.25),
    "eval": lambda net, _: net.eval(),
    "one layer's eval": lambda net, _: net.norm.eval(),
    "container": lambda net, _: net.gains["out"].append(2.0),
    "namespace": lambda net, _: setattr(net.config, "gain", 2.0),
    "slot": lambda net, _: setattr(net.slotted, "gain", 2.0),
    "class attribute": lambda _, patch: patch.setattr(Net, "power", 2),
    "shadowed class attribute": lambda net, _: setattr(net, "power", 2),
    "method": lambda _, patch: patch.setattr(Net, "finish", lambda self, x: -x),
    "layer's class": lambda _, patch: patch.setattr(nn.ReLU, "forward", lambda self, x: x.sin()),
    "global": lambda _, patch: patch.setattr(sys.modules[__name__], "SCALE", 2.0),
    "global function": lambda _, patch: patch.setattr(sys.modules[__name__], "helper", flow.sin),
    "global dict": lambda _, patch: patch.setitem(TABLE, "gain", 2.0),
    "python module": lambda _, patch: patch.setattr(settings, "gain", 2.0),
    "hook": lambda net, _: net.norm.register_forward_hook(lambda module, args, output: output + 1),
    "patched forward": lambda net, _: setattr(net.act, "forward", functools.partial(flow.mul, other=2)),
    "jflow function": lambda net, _: setattr(net, "squash", flow.cos),
    "forward of the class": lambda _, patch: patch.setattr(Net, "forward", lambda self, x: self.norm(x)),
    "a layer's class": lambda net, _: setattr(net.act, "__class__", nn.Tanh),
    "new name in a python module": lambda _, patch: patch.setattr(settings, "extra", 2.0, raising=False),
    "behind a weak reference": lambda net, _: setattr(net.referent(), "gain", 2.0),
    "seed": lambda net, _: flow.manual_seed(5),
    "grad mode": lambda net, _: flow.set_grad_enabled(False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_calls_takes_effect(agree, change):
    def script(compile):
        settings.gain = REFERENT.gain = 1.0
        with pytest.MonkeyPatch.context() as patch, flow.enable_grad():
            net = Net()
            model, x = compile(net), flow.randn(3, 4)
            for step in range(9):
                if step == 4:
                    CHANGES[change](net, patch)
                yield model(x), net.norm.running_mean, net.norm.num_batches_tracked

    assert agree(script) >= 3


def test_new_weights_take_effect_with_no_recording_and_no_compile(activity):
    settings.gain = REFERENT.gain = 1.0
    net = Net().eval()
    model, x = flow.oneflow_compile(net), flow.randn(3, 4)
    with flow.no_grad():
        old = [model(x).tolist() for _ in range(4)][-1]
        model.load_state_dict({name: each + 1 for name, each in Net().state_dict().items()})
        merge_lora(net, None)
        net.shift = flow.ones(4)
        flow.synchronize()
        recordings = model._compiled.replayer.recordings
        activity.restart()
        new = model(x).tolist()
    assert (activity.built, model._compiled.replayer.recordings) == (0, recordings)
    assert new != old


def test_closures_and_defaults(agree):
    def script(compile):
        weight, gains = flow.ones(2), [1]

        def function(x, offset=[0]):  # noqa: B006
            return x * weight * gains[0] + offset[0]

        compiled = compile(function)
        for step in range(16):
            weight = flow.full((2,), float(step))
            gains[0], function.__defaults__[0][0] = step // 4, step // 8
            yield compiled(flow.ones(2))

    assert agree(script) == 8


def test_python_arguments_are_part_of_the_key(agree):
    def script(compile):
        add = compile(lambda x, n: x + n)
        for n in [0, 1, 1.0, True, 0.0, -0.0, 2] * 3:
            yield add(flow.zeros(1, dtype=flow.int64), n), 1 / add(flow.tensor([-0.0]), n)

    assert agree(script, size=14) == 14


def test_a_decorated_method_serves_each_instance(agree):
    def script(compile):
        class Scaler(nn.Module):
            def __init__(self, gain):
                super().__init__()
                self.gain, self.weight = gain, nn.Parameter(flow.randn(2))

            @compile
            def forward(self, x):
                return x * self.weight * self.gain

        instances = [Scaler(1), Scaler(1), Scaler(3)]
        for each in instances * 3:
            yield each(flow.ones(2))

    assert agree(script) == 5


def test_state_that_the_code_does_not_name_may_change_freely(agree):
    class Trainer:
        def __init__(self):
            self.model, self.step, self.history = nn.Linear(2, 1), 0, []
            self.optimizer = flow.optim.SGD(self.model.parameters(), lr=0.1)

        def train(self, update):
            for self.step in range(20):
                self.history.append(update(flow.ones(2)))
            return self.history

        def update(self, x):
            self.model.train()
            self.optimizer.zero_grad()
            loss = self.model(x).square().sum()
            loss.backward()
            self.optimizer.step()
            return loss.detach()

    def script(compile):
        trainer = Trainer()
        yield trainer.train(compile(trainer.update))

    assert agree(script) == 17


def test_assignments_are_replayed(agree):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.state, self.flip = nn.Linear(2, 2), None, False
            self.register_buffer("calls", flow.zeros(()))

        def forward(self, x):
            hidden = self.cell(x if self.state is None else x + self.state[0]).tanh()
            self.state, self.latest, self.flip = (hidden.detach(), x), hidden, not self.flip
            self.calls += 1
            return hidden if self.flip else -hidden

    def script(compile):
        total, net = flow.zeros(2), Recurrent()

        def function(x):
            nonlocal total
            total = total + net(x).detach()

        compiled = compile(function)
        for _ in range(10):
            yield compiled(flow.randn(2)), total, net.calls, net.latest, net.flip

    assert agree(script) == 5


def test_random_draws_advance(agree, device):
    def script(compile):
        own = flow.Generator().manual_seed(3)

        def draw():
            noise = flow.rand(3).to(device) + flow.randn(3, generator=own, device=device)
            return nn.functional.dropout(noise), flow.randint(100, (2,))

        compiled = compile(draw)
        for _ in range(5):
            yield compiled(), flow.rand(1), flow.rand(1, generator=own)

    assert agree(script) == 3


def test_the_precision_switches_are_part_of_the_key(agree):
    def script(compile):
        ones = compile(lambda: flow.rand(2))
        try:
            for step in range(8):
                flow.set_default_dtype(flow.float64 if step >= 4 else flow.float32)
                yield ones()
        finally:
            flow.set_default_dtype(flow.float32)

    assert agree(script) == 4


def test_the_class_of_a_dataclass_argument_is_state(agree):
    def script(compile):
        @dataclass
        class Batch:
            x: flow.Tensor
            gain = 1

        function = compile(lambda batch: batch.x * batch.gain)
        for step in range(8):
            Batch.gain = step // 4
            yield function(Batch(flow.ones(1)))

    assert agree(script) == 4


def test_random_numbers_in_another_thread_do_not_count(agree):
    def script(compile):
        def function(x):
            (thread := threading.Thread(target=draw)).start()
            thread.join()
            return x + 1

        draw = itertools.starmap(random.random, itertools.repeat(())).__next__
        compiled = compile(function)
        for _ in range(4):
            yield compiled(flow.ones(1))

    assert agree(script) == 2
