"""Launching a program that spans processes."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax

from jflow.engine.watchdog import Wait

# A GPU runs its launches in order, so ranks must agree on the order of those that they share.
turn = threading.Lock()
unsent: set[object] = set()  # the messages whose launch on this rank's GPU waits for their receiver


@contextmanager
def together(what: str, ranks: Sequence[int], *, first: bool = False, inputs: Any = ()) -> Iterator[Wait]:
    """Watch a launch that all of `ranks` make, each with the same `what`. An exception ends the job.

    The `first` launch of a program may make connections, so it waits for `inputs` and then for the others.
    """
    if first:
        jax.block_until_ready(inputs)
    with Wait(what, ranks) as wait:
        if first or unsent:  # a peer may need a message before it comes here, and this must not bar its way
            wait.meet()
        yield wait
