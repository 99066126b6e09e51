"""Calling a module with other tensors in place of its own."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from jflow.autograd import no_grad
from jflow.core import functions
from jflow.core.tensor import Tensor
from jflow.nn import Module


def functional_call(
    module: Module,
    parameter_and_buffer_dicts: Mapping[str, Tensor] | Sequence[Mapping[str, Tensor]],
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """`module(*args, **kwargs)`, with the given tensors in the places that their dotted names say.

    With `tie_weights`, one name replaces a tensor wherever the module has it. With `strict`, the names must
    be just those of the module. A tensor that the module assigns to such a place goes into the dict.
    """
    dicts: Any = parameter_and_buffer_dicts
    dicts = [dicts] if isinstance(dicts, Mapping) else dicts
    given = {name: tensor for each in dicts for name, tensor in each.items()}
    if len(given) < sum(map(len, dicts)):
        repeated = [name for name in given if sum(name in each for each in dicts) > 1]
        raise ValueError(f"{repeated} are in more than one of the dicts")
    own = dict(
        [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    )
    if tie_weights:
        given |= _tied(own, given)
    if strict and given.keys() != own.keys():
        missing, unknown = sorted(own.keys() - given.keys()), sorted(given.keys() - own.keys())
        raise RuntimeError(f"the tensors do not fit the module: missing {missing}, unexpected {unknown}")
    places = {name: _place(module, name, tensor) for name, tensor in given.items()}
    before = [(attributes, leaf, attributes.get(leaf, _ABSENT)) for attributes, leaf in places.values()]
    try:
        for name, (attributes, leaf) in places.items():
            attributes[leaf] = given[name]
        result = module(
            *(args if isinstance(args, tuple) else () if args is None else (args,)), **(kwargs or {})
        )
        for each in dicts:
            for name in each:
                attributes, leaf = places[name]
                if attributes[leaf] is not given[name]:
                    each[name] = attributes[leaf]
        return result
    finally:
        for attributes, leaf, old in before:
            attributes.pop(leaf, None) if old is _ABSENT else attributes.update({leaf: old})


_ABSENT = object()


def _place(module: Module, name: str, tensor: Any) -> tuple[dict[str, Any], str]:
    if tensor is not None and not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    path, _, leaf = name.rpartition(".")
    return vars(module.get_submodule(path)), leaf


def _tied(own: dict[str, Tensor], given: dict[str, Tensor]) -> dict[str, Tensor]:
    """What takes the place of each of `own`, under any of its names."""
    names = defaultdict(list)
    for name in filter(own.__contains__, given):
        names[own[name]].append(name)
    for tied in names.values():
        if any(given[name] is not given[tied[0]] for name in tied):
            raise ValueError(f"{tied} are tied, but get different tensors; pass one, or tie_weights=False")
    return {name: given[names[tensor][0]] for name, tensor in own.items() if tensor in names}


def stack_module_state(models: Sequence[Module]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The parameters and the buffers of like models, stacked into new leaves for `vmap`."""
    if len({(type(model), model.training) for model in models}) != 1:
        raise RuntimeError("stack_module_state needs at least one model, all of one class and in one mode")

    def stacked(members: list[dict[str, Any]]) -> dict[str, Tensor]:
        with no_grad():
            stacks = {name: functions.stack([each[name] for each in members]) for name in members[0]}
        return {name: stack.requires_grad_(members[0][name].requires_grad) for name, stack in stacks.items()}

    parameters = stacked([dict(model.named_parameters()) for model in models])
    return parameters, stacked([dict(model.named_buffers()) for model in models])
