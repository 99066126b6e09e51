"""Saving a module tree to a state dict, and loading one into it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jflow.autograd import no_grad
from jflow.core import factories
from jflow.core.tensor import Tensor
from jflow.engine import schedule
from jflow.engine.interrupts import uninterrupted
from jflow.nn.parameter import Parameter

if TYPE_CHECKING:
    from jflow.nn.modules.module import Module

EXTRA_STATE = "_extra_state"


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if not any(self):
            return "<All keys matched successfully>"
        return f"IncompatibleKeys(missing_keys={self.missing_keys}, unexpected_keys={self.unexpected_keys})"


def _persistent(module: Module) -> Iterator[tuple[str, Tensor]]:
    for name, persistent in (module._parameter_names | module._buffer_names).items():
        if persistent and (tensor := vars(module)[name]) is not None:
            yield name, tensor


def _children(module: Module) -> Iterator[tuple[str, Module]]:
    return ((name, child) for name, child in module._modules.items() if child is not None)


def _refuse_override(module: Module, name: str, hook: str) -> None:
    if hasattr(module, name):
        raise NotImplementedError(
            f"{type(module).__name__} defines {name}, which is never called; use {hook}"
        )


def save(module: Module, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
    _refuse_override(module, "_save_to_state_dict", "register_state_dict_post_hook")
    for hook in module._module_hooks.of("save_pre"):
        hook.function(module, prefix, keep_vars)
    for name, tensor in _persistent(module):
        destination[prefix + name] = tensor if keep_vars else tensor.detach()
    if hasattr(module, "get_extra_state"):
        destination[prefix + EXTRA_STATE] = module.get_extra_state()
    for name, child in _children(module):
        child.state_dict(destination=destination, prefix=f"{prefix}{name}.", keep_vars=keep_vars)
    for hook in module._module_hooks.of("save_post"):
        hook.function(module, destination, prefix, {})


def _copy_for(target: Tensor, source: Tensor) -> Tensor:
    """A checkpoint holds whole values, so a local one serves a global model, and the reverse."""
    if source.is_global == target.is_global:
        return source.clone()
    if target.is_global:
        return factories.tensor(source, placement=target.placement, sbp=target.sbp)
    return factories.tensor(source._fetch())


class Loader:
    """Checks a whole state dict against a module tree before it writes anything."""

    def __init__(self, state_dict: Mapping[str, Any], strict: bool, assign: bool) -> None:
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"a state dict must be a mapping, not {type(state_dict).__name__}")
        self.entries, self.strict, self.assign = dict(state_dict), strict, assign
        self.keys = IncompatibleKeys([], [])
        self.errors: list[str] = []
        self.expected: set[str] = set()
        self.modules: list[Module] = []
        self.writes: list[tuple[Module, str, Tensor]] = []
        self.extras: list[tuple[Any, Any]] = []

    def load(self, root: Module) -> IncompatibleKeys:
        self._match(root, "")
        self.keys.unexpected_keys.extend(key for key in self.entries if key not in self.expected)
        post_hooks = [
            (module, hook) for module in self.modules for hook in module._module_hooks.of("load_post")
        ]
        # A post-hook sees the loaded module and may excuse keys, so their check has to wait for it.
        self._refuse_faults(root, check_keys=self.strict and not post_hooks)
        with uninterrupted(), no_grad():
            self._assign() if self.assign else self._copy()
            schedule.run_pending()
        for module, extra in self.extras:
            module.set_extra_state(extra)
        for module, hook in post_hooks:
            hook.function(module, self.keys)
        self._refuse_faults(root, check_keys=self.strict)
        return self.keys

    def _match(self, module: Module, prefix: str) -> None:
        _refuse_override(module, "_load_from_state_dict", "register_load_state_dict_pre_hook")
        for hook in module._module_hooks.of("load_pre"):
            hook.function(module, self.entries, prefix, {}, self.strict, *self.keys, self.errors)
        for name, target in _persistent(module):
            key = prefix + name
            if self._find(key) and (source := self._checked(key, target)) is not None:
                self.writes.append((module, name, source))
        if hasattr(module, "set_extra_state") and self._find(prefix + EXTRA_STATE):
            self.extras.append((module, self.entries[prefix + EXTRA_STATE]))
        for name, child in _children(module):
            self._match(child, f"{prefix}{name}.")
        self.modules.append(module)

    def _find(self, key: str) -> bool:
        self.expected.add(key)
        # Checkpoints often leave out a batch norm's count, which then keeps its value.
        if key not in self.entries and key.rpartition(".")[2] != "num_batches_tracked":
            self.keys.missing_keys.append(key)
        return key in self.entries

    def _checked(self, key: str, target: Tensor) -> Tensor | None:
        source = self.entries[key]
        if isinstance(source, np.ndarray | np.generic):
            source = factories.tensor(np.asarray(source))
        if not isinstance(source, Tensor):
            fault = f"{key} must be a tensor or a NumPy array, not {type(source).__name__}"
        elif target.ndim == 0 and source.shape == (1,):
            return source[0]
        elif source.shape != target.shape:
            fault = (
                f"size mismatch for {key}: the state dict has shape {tuple(source.shape)}, "
                f"but the module has {tuple(target.shape)}"
            )
        elif self.assign and target.requires_grad and not (source.is_floating_point() or source.is_complex()):
            fault = f"{key} requires a gradient, so it cannot be assigned a tensor of {source.dtype}"
        else:
            return source
        self.errors.append(fault)
        return None

    def _refuse_faults(self, root: Module, check_keys: bool) -> None:
        faults = [
            f"{kind} key(s) in state_dict: {', '.join(map(repr, keys))} (strict=False allows this)"
            for kind, keys in zip(("Missing", "Unexpected"), self.keys)
            if keys and check_keys
        ]
        if faults or self.errors:
            heading = f"Error(s) in loading state_dict for {type(root).__name__}:"
            raise RuntimeError("\n\t".join([heading, *faults, *self.errors]))

    def _copy(self) -> None:
        # A source may be a tensor of this very module, which an earlier write would change.
        sources = [_copy_for(vars(module)[name], source) for module, name, source in self.writes]
        for (module, name, _), source in zip(self.writes, sources):
            vars(module)[name].copy_(source)

    def _assign(self) -> None:
        replacements = {}
        for module, name, source in self.writes:
            target = vars(module)[name]
            if name in module._parameter_names:
                source = source if isinstance(source, Parameter) else Parameter(source, requires_grad=False)
                source.requires_grad = target.requires_grad
            replacements[target] = source
        for module in self.modules:  # every holder of a tensor gets its replacement, so ties survive
            for name, tensor in _persistent(module):
                vars(module)[name] = replacements.get(tensor, tensor)
