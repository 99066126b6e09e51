"""This process's place in its job. No call is needed first."""

from __future__ import annotations

from jflow.engine import devices, ranks, watchdog
from jflow.engine.placements import placement
from jflow.parallel.redirection import redirectable


def _identity() -> ranks.Identity:
    devices.expect_job()
    return ranks.identity()


@redirectable
def get_rank() -> int:
    """This process's number in the job, from 0."""
    return _identity().rank


@redirectable
def get_local_rank() -> int:
    """This process's number on its machine, which is also that of its GPU."""
    return _identity().local_rank


@redirectable
def get_world_size() -> int:
    """How many processes the job has."""
    return _identity().size


def get_node_size() -> int:
    """How many machines the job has."""
    if (nodes := _identity().nodes) is not None:
        return nodes
    devices.backend()
    dog = watchdog.watchdog
    return len({hello["address"] for hello in dog.present.values()}) if dog else 1


def all_device_placement(device_type: str) -> placement:
    """Every rank of the job or, in a process of its own, every GPU or the one CPU."""
    return placement.all(device_type)
