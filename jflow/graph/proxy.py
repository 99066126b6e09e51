"""A module as a graph holds it: with settings that belong to that graph alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from jflow.core.tensor import Tensor
from jflow.core.trees import map_leaves
from jflow.engine.placements import placement as Placement
from jflow.nn import Module
from jflow.utils.checkpoint import checkpoint

_WALKS = ("children", "modules", "named_children", "named_modules", "get_submodule", "values", "items")


class GraphModule:
    """One module's settings in one graph."""

    def __init__(self) -> None:
        self.activation_checkpointing = False
        self.stage_id: int | None = None
        self.stage_placement: Placement | None = None

    def set_stage(self, stage_id: int | None = None, placement: Placement | None = None) -> None:
        """Make it part of a pipeline stage. Its inputs go to `placement`, or to its parameters'."""
        if stage_id is not None and (not isinstance(stage_id, int) or stage_id < 0):
            raise ValueError(f"stages count from 0, so {stage_id!r} is no stage_id")
        if not isinstance(placement, Placement | None):
            raise TypeError(f"a stage runs on a jflow.placement, not on {placement!r}")
        self.stage_id, self.stage_placement = stage_id, placement

    @property
    def is_staged(self) -> bool:
        return self.stage_id is not None or self.stage_placement is not None

    def forward_of(self, module: Module) -> Callable[..., Any]:
        forward = module.forward
        if self.activation_checkpointing:
            forward = partial(checkpoint, forward, use_reentrant=False)
        own = (each.placement for each in module.parameters() if each.is_global)
        where = self.stage_placement or next(own, None) if self.is_staged else None
        return forward if where is None else partial(_call_on, where, forward)


def _call_on(where: Placement, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = map_leaves(
        lambda each: each.to(where) if isinstance(each, Tensor) else each, (args, kwargs)
    )
    return forward(*args, **kwargs)


class Settings(dict[Module, GraphModule]):
    @property
    def has_stages(self) -> bool:
        return any(own.is_staged for own in self.values())

    @contextmanager
    def applied(self) -> Iterator[None]:
        """For the block alone, since eager code shares the modules."""
        chosen = [module for module, own in self.items() if own.activation_checkpointing or own.is_staged]
        patches = [vars(module).get("forward") for module in chosen]
        for module in chosen:
            vars(module)["forward"] = self[module].forward_of(module)
        try:
            yield
        finally:
            for module, patch in zip(chosen, patches):
                vars(module).pop("forward") if patch is None else vars(module).update(forward=patch)


class ProxyModule:
    """It acts as its module, and gives submodules as proxies too."""

    _module: Module
    _settings: Settings

    def __init__(self, module: Module, settings: Settings) -> None:
        vars(self).update(_module=module, _settings=settings)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._module)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """With `nn.Module` the module itself, and with `GraphModule` its settings. Otherwise `Module.to`."""
        if args and args[0] is Module:
            return self._module
        if args and args[0] is GraphModule:
            return self._settings.setdefault(self._module, GraphModule())
        return self._wrapped(self._module.to(*args, **kwargs))

    def _wrapped(self, found: Any) -> Any:
        if issubclass(type(found), Module):
            return ProxyModule(found, self._settings)
        return tuple(map(self._wrapped, found)) if type(found) is tuple else found

    def _walk(self, name: str, *args: Any, **kwargs: Any) -> Any:
        found = getattr(self._module, name)(*args, **kwargs)
        return self._wrapped(found) if isinstance(found, Module) else map(self._wrapped, found)

    def __getattr__(self, name: str) -> Any:
        found = getattr(object.__getattribute__(self, "_module"), name)
        return partial(self._walk, name) if name in _WALKS and callable(found) else self._wrapped(found)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._module, name, value._module if isinstance(value, ProxyModule) else value)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._module(*args, **kwargs)

    def __getitem__(self, index: Any) -> Any:
        return self._wrapped(self._module[index])  # type: ignore[index]

    def __iter__(self) -> Iterator[Any]:
        return self._walk("__iter__")

    def __len__(self) -> int:
        return len(self._module)

    def __bool__(self) -> bool:
        return bool(self._module)

    def __repr__(self) -> str:
        return repr(self._module)
