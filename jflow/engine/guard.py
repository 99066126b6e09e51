"""Launching programs that span processes, in an order that all of them agree on."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax

from jflow.engine.watchdog import Wait

unsent: set[object] = set()  # the messages from this rank's GPU that have yet to arrive
_latest: dict[str, Any] = {}  # for each platform, a result of the last launch


@contextmanager
def together(
    what: str, ranks: Sequence[int], *, first: bool = False, inputs: Any = (), timeout: float | None = None
) -> Iterator[Wait]:
    """Watch a launch that all of `ranks` make, each with the same `what`. An exception ends the job.

    The `first` launch of a program may make connections, so it waits for `inputs` and then for the others.
    """
    finish("cpu")  # a small CPU program would overtake the last one, and Gloo mix up their data
    if first:
        jax.block_until_ready(inputs)
    with Wait(what, ranks, timeout=timeout) as wait:
        if first or unsent:  # a peer may need a message before it comes here, and this must not bar its way
            wait.meet()
        yield wait
    if wait.platform is not None:
        _latest[wait.platform] = wait.result


def finish(platform: str) -> None:
    """Wait for this rank's launches with others there. Its watchdog follows them, and reports a failure."""
    if (result := _latest.pop(platform, None)) is not None:
        result.block_until_ready()
