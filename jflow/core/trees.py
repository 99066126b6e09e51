"""Arguments and results that nest in tuples, lists, dicts and dataclasses.

JAX's pytrees would sort a dict's keys, and take a dataclass only once it is registered.
"""

from __future__ import annotations

import dataclasses
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple


class Branch(NamedTuple):
    """The shape of a container. A leaf's is None."""

    type: Any
    keys: tuple[Any, ...]
    fields: tuple[str, ...]  # attributes, which follow the items in `children`
    children: tuple[Branch | None, ...]
    factory: Any = None  # a defaultdict's


def flatten(tree: Any, leaves: list[Any]) -> Branch | None:
    """Append the leaves of `tree` to `leaves`, and return its shape."""
    cls = type(tree)
    if cls is tuple or cls is list or (isinstance(tree, tuple) and hasattr(cls, "_make")):
        return Branch(cls, (), (), tuple([flatten(item, leaves) for item in tree]))
    is_record = hasattr(cls, "__dataclass_fields__")
    if not is_record and cls not in (dict, OrderedDict, defaultdict):
        leaves.append(tree)
        return None
    items = dict(tree) if isinstance(tree, dict) else {}
    names = (
        [field.name for field in dataclasses.fields(tree) if hasattr(tree, field.name)] if is_record else []
    )
    fields = {name: getattr(tree, name) for name in names} | getattr(tree, "__dict__", {})
    children = tuple([flatten(child, leaves) for child in (*items.values(), *fields.values())])
    return Branch(cls, tuple(items), tuple(fields), children, getattr(tree, "default_factory", None))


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
