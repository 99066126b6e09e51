"""Arguments and results that nest in tuples, lists, dicts and dataclasses.

JAX's pytrees would sort a dict's keys, and take a dataclass only once it is registered.
"""

from __future__ import annotations

import dataclasses
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple


class Branch(NamedTuple):
    """The shape of a container. A leaf's is None."""

    type: Any
    keys: tuple[Any, ...]
    fields: tuple[str, ...]  # attributes, which follow the items in `children`
    children: tuple[Branch | None, ...]
    factory: Any = None  # a defaultdict's
    key_types: tuple[type, ...] = ()  # which keep 1, 1.0 and True apart


def flatten(tree: Any, leaves: list[Any], whole: Container[int] = ()) -> Branch | None:
    """Append the leaves of `tree` to `leaves`, and return its shape. `whole` has the ids of more leaves."""
    cls = object if id(tree) in whole else type(tree)
    if cls is tuple or cls is list or (isinstance(tree, tuple) and hasattr(cls, "_make")):
        return Branch(cls, (), (), tuple([flatten(item, leaves, whole) for item in tree]))
    if not hasattr(cls, "__dataclass_fields__") and cls not in (dict, OrderedDict, defaultdict):
        leaves.append(tree)
        return None
    items = dict(tree) if isinstance(tree, dict) else {}
    fields = _attributes(tree)
    children = tuple([flatten(child, leaves, whole) for child in (*items.values(), *fields.values())])
    factory = getattr(tree, "default_factory", None)
    return Branch(cls, tuple(items), tuple(fields), children, factory, tuple(map(type, items)))


def _attributes(tree: Any) -> dict[str, Any]:
    """A dataclass's fields that are set, then whatever else the instance has."""
    declared = dataclasses.fields(tree) if dataclasses.is_dataclass(tree) else ()
    own = {field.name: getattr(tree, field.name) for field in declared if hasattr(tree, field.name)}
    return own | getattr(tree, "__dict__", {})


def unflatten(shape: Branch | None, leaves: Iterator[Any]) -> Any:
    """A tree of that shape, with the next of `leaves`."""
    if shape is None:
        return next(leaves)
    cls, children = shape.type, [unflatten(child, leaves) for child in shape.children]
    if issubclass(cls, tuple | list):
        return getattr(cls, "_make", cls)(children)
    tree = cls(shape.factory) if cls is defaultdict else cls.__new__(cls)
    for key, child in zip(shape.keys, children):
        tree[key] = child
    for name, child in zip(shape.fields, children[len(shape.keys) :]):
        object.__setattr__(tree, name, child)
    return tree


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """A tree like `tree`, with `function` of each of its leaves."""
    leaves: list[Any] = []
    return unflatten(flatten(tree, leaves), map(function, leaves))


def spread(prefix: Any, shape: Branch | None, name: str, *, exactly: bool = False) -> list[Any]:
    """For each leaf of `shape`, what `prefix` has there. Unless `exactly`, a leaf may cover a branch."""
    if shape is None and isinstance(prefix, tuple) and len(prefix) == 1 and not exactly:
        (prefix,) = prefix
    leaves: list[Any] = []
    own = flatten(prefix, leaves)
    return list(_spread(own, iter(leaves), shape, name, exactly))


def _spread(own: Branch | None, leaves: Iterator[Any], shape: Branch | None, name: str, exactly: bool) -> Any:
    if own is None and (shape is None or not exactly):
        return [next(leaves)] * _size(shape)
    if own is None or shape is None or _labels(own).keys() != _labels(shape).keys():
        raise ValueError(
            f"{name} cannot be matched up: {_outline(own)} stands where there is {_outline(shape)}"
        )
    theirs = _labels(shape)
    parts = {key: _spread(child, leaves, theirs[key], name, exactly) for key, child in _labels(own).items()}
    return [leaf for key in theirs for leaf in parts[key]]


def _labels(shape: Branch) -> dict[Any, Branch | None]:
    return dict(zip((*shape.keys, *shape.fields) or range(len(shape.children)), shape.children))


def _size(shape: Branch | None) -> int:
    return 1 if shape is None else sum(map(_size, shape.children))


def _outline(shape: Branch | None) -> str:
    if shape is None:
        return "a single item"
    return f"a {shape.type.__name__} of {list(shape.keys + shape.fields) or len(shape.children)}"


def parts(container: Any) -> dict[Any, Any]:
    """The items of a list, tuple or dict, and the attributes of a dataclass, by what reaches them."""
    if isinstance(container, list | tuple | dict):
        return dict(container.items() if isinstance(container, dict) else enumerate(container))
    return _attributes(container)


def containers(tree: Any) -> Iterator[Any]:
    """The branches of `tree` that can be changed in place, parents first."""
    if flatten(tree, []) is not None:
        if not isinstance(tree, tuple):
            yield tree
        for part in parts(tree).values():
            yield from containers(part)
