"""A module as a graph holds it: with settings that belong to that graph alone."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from jflow.nn import Module
from jflow.utils.checkpoint import checkpoint

_WALKS = ("children", "modules", "named_children", "named_modules", "get_submodule", "values", "items")


class GraphModule:
    """One module's settings in one graph."""

    def __init__(self) -> None:
        self.activation_checkpointing = False

    def set_stage(self, stage_id: int | None = None, placement: Any = None) -> None:
        """Refused: jflow has no tensors that span devices."""
        raise NotImplementedError(
            "pipeline stages need global tensors, which jflow lacks; leave set_stage out"
        )


class Settings(dict[Module, GraphModule]):
    @contextmanager
    def applied(self) -> Iterator[None]:
        """For the block alone, since eager code shares the modules."""
        chosen = [module for module, own in self.items() if own.activation_checkpointing]
        patches = [vars(module).get("forward") for module in chosen]
        for module in chosen:
            vars(module)["forward"] = partial(checkpoint, module.forward, use_reentrant=False)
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
