"""The extension point through which per-device code takes over `jflow.comm` and `jflow.env`."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class Redirection(threading.local):
    target: Any = None  # while it is set, its methods are called in place of the functions of their names


redirection = Redirection()


def redirectable(function: Callable[P, R]) -> Callable[P, R]:
    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if redirection.target is None:
            return function(*args, **kwargs)
        method = getattr(redirection.target, function.__name__, None)
        if method is None:
            raise RuntimeError(f"{function.__name__} cannot be used inside {redirection.target.name}")
        return method(*args, **kwargs)

    return call
