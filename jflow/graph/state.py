"""Optimizer state under the flat names of a graph's state dict, such as "model.weight-momentum"."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from jflow.core.tensor import Tensor
from jflow.optim import Optimizer

_SUFFIXES = {"momentum_buffer": "momentum", "exp_avg": "m", "exp_avg_sq": "v", "max_exp_avg_sq": "max_v"}
_NAMES = {suffix: name for name, suffix in _SUFFIXES.items()}


def _prefixes(optimizer: Optimizer, number: int, paths: Mapping[Tensor, str]) -> dict[Any, str]:
    """For each key of the optimizer's own state dict."""
    named = {
        at: paths.get(each, f"optimizer{number}.{at}") for at, each in enumerate(optimizer._parameters())
    }
    return {key: f"optimizer{number}.{key}" for key in optimizer.state_dict()["state"]} | named


def flat_state(optimizer: Optimizer, number: int, paths: Mapping[Tensor, str]) -> dict[str, Any]:
    prefixes = _prefixes(optimizer, number, paths)
    return {
        f"{prefixes[key]}-{_SUFFIXES.get(name, name)}": value
        for key, state in optimizer.state_dict()["state"].items()
        for name, value in state.items()
    }


def take_state(
    optimizer: Optimizer, number: int, paths: Mapping[Tensor, str], flat: dict[str, Any], steps: int
) -> dict[str, Any]:
    """The optimizer's state dict, from entries that are removed from `flat`."""
    keys = {prefix: key for key, prefix in _prefixes(optimizer, number, paths).items()}
    state: dict[Any, dict[str, Any]] = {}
    for entry in list(flat):
        prefix, _, suffix = entry.rpartition("-")
        owner, _, own = prefix.partition(".")
        if prefix in keys or owner == f"optimizer{number}":
            state.setdefault(keys.get(prefix, own), {})[_NAMES.get(suffix, suffix)] = flat.pop(entry)
    for each in state.values():
        if "exp_avg" in each:  # OneFlow keeps one count, for the whole graph
            each.setdefault("step", steps)
    return optimizer.state_dict() | {"state": state}
