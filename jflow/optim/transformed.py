"""Optax transformations as optimizers."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jflow.core import factories
from jflow.core.foreign import Arguments, Given, restored, storable
from jflow.core.tensor import Tensor, compute
from jflow.engine.binding import binder
from jflow.engine.capture import outside
from jflow.engine.foreign import Memo, keeps_doubles
from jflow.nn.utils.gradients import with_gradients
from jflow.optim.optimizer import Optimizer, ParamGroup, Params, following

# In a group they would do nothing, unless the transformation injects them.
_USUAL_SETTINGS = ("lr", "learning_rate", "weight_decay", "momentum", "betas", "eps", "transformation")
_ACCUMULATORS = ("acc_grads", "grad_acc")  # in the states of `MultiSteps` and `apply_every`
_Names = tuple[Any, ...]  # the keys of the dict of parameters that Optax sees


class _Slot(NamedTuple):
    """One array of Optax's state."""

    path: str
    shape: tuple[int, ...]
    dtype: Any
    owner: Any  # the name of the parameter that it belongs to, if any
    accumulates: bool  # it gathers gradients for a later step
    setting: str | None  # the key of an injected number in the group


class Optax(Optimizer):
    """Steps by an Optax transformation, such as `optax.adamw(1e-3)`.

    The transformation sees each group as a dict, by name if the parameters are given with names and by
    position otherwise. Numbers from `optax.inject_hyperparams` are the group's settings, with
    `learning_rate` as "lr". Keywords of `step` go to the transformation's `update`.
    """

    state: defaultdict[Any, dict[str, Any]]  # for each group, the arrays of Optax's state by path

    def __init__(self, params: Params | Mapping[str, Tensor], transformation: Any) -> None:
        if not (hasattr(transformation, "init") and hasattr(transformation, "update")):
            raise TypeError(
                f"expected an Optax transformation such as optax.adam(1e-3), but got {transformation!r}"
            )
        from jflow.capture.traces import Traces  # that package imports this one

        self._traces, self._memo = Traces(_on_plain_parameters(transformation), "optax_step"), Memo()
        super().__init__(params.items() if isinstance(params, Mapping) else params, {})

    @property
    def _transformation(self) -> Any:
        return self._traces.__wrapped__

    def _check(self, group: ParamGroup) -> None:
        if len(set(_names(group))) < len(group["params"]):
            raise ValueError("the parameters of a group need different names")
        settings = [slot.setting for slot in self._slots(group) if slot.setting]
        self._refuse_unused(group, settings)
        if not all(name in group for name in settings):
            for name, value in self._initial(group, only_settings=True).items():
                # The shortest decimal of a float32 is the number that the user wrote.
                group.setdefault(name, float(str(value._fetch()[()])))

    def _refuse_unused(self, group: ParamGroup, settings: Any) -> None:
        for name in _USUAL_SETTINGS:
            if name in group.data and name not in settings:
                raise ValueError(
                    f"the transformation would not see the group's {name!r}, only {list(settings)}. "
                    "Make it with optax.inject_hyperparams, whose learning_rate is the group's 'lr'"
                )

    def _slots(self, group: ParamGroup) -> list[_Slot]:
        names, specs = _names(group), tuple([parameter._spec for parameter in group["params"]])
        slots = self._memo.get((names, specs))
        if slots is None:
            with jax.enable_x64(keeps_doubles(specs, binder.settings)):
                shapes = [jax.ShapeDtypeStruct(spec.shape, spec.dtype) for spec in specs]
                slots, _ = _describe(self._transformation, dict(zip(names, shapes)))
            self._memo.remember((names, specs), slots)
        return slots

    def _initial(self, group: ParamGroup, *, only_settings: bool) -> dict[str, Tensor]:
        key = _names(group), only_settings
        start = partial(_start, self._transformation, *key)
        with outside():
            arguments = Arguments((), {})
            return self._traces.apply(start, arguments, group["params"], key=key, differentiable=False)

    def _record_step(self, **extra: Any) -> None:
        for position, group in enumerate(self.param_groups):
            parameters = group["params"]
            with_gradients(parameters)  # which keeps replicas' earlier work out of this program
            gradients = [parameter._grad for parameter in parameters]
            present = tuple([gradient is not None for gradient in gradients])
            if not (any(present) or self._keeps_in_step(group)):
                continue
            slots, names = self._slots(group), _names(group)
            state = self._state_of(position, group, slots)
            settings = {slot.setting: group.setting(slot.setting) for slot in slots if slot.setting}
            self._refuse_unused(group, settings)
            self._traces.apply(
                partial(_step, self._transformation, names, present),
                Arguments([Given(settings)], extra),
                [*parameters, *state, *(gradient for gradient in gradients if gradient is not None)],
                key=(names, present),
                differentiable=False,
            )

    def _keeps_in_step(self, group: ParamGroup) -> bool:
        """A group that accumulates counts the steps of the others too, so that all of them emit together."""
        accumulates = group["params"] and any(slot.accumulates for slot in self._slots(group))
        return bool(accumulates) and any(parameter._grad is not None for parameter in self._parameters())

    def _state_of(self, position: int, group: ParamGroup, slots: list[_Slot]) -> list[Tensor]:
        """It starts from the parameters as they are at the first step, and follows them to their device."""
        state, place = self.state[_state_key(position)], group["params"][0].device
        paths = [slot.path for slot in slots]
        if paths and not state:
            state.update(self._initial(group, only_settings=False))
            compute(state.values())  # on their own, so that the first step is the same program as the rest
        elif paths and state[paths[0]].device is not place:
            with outside():
                state.update({path: tensor.to(place) for path, tensor in state.items()})
        owners = dict(zip(_names(group), group["params"])) if place.is_global else {}
        for slot in slots if owners else ():
            if slot.owner in owners and slot.shape == owners[slot.owner].shape:
                state[slot.path] = following(owners[slot.owner], state[slot.path])
        return [state[path] for path in paths]

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Copy in settings and state. Those of another transformation or model change nothing."""
        state = {key: dict(entries) for key, entries in state_dict["state"].items() if entries}
        if unknown := set(state).difference(map(_state_key, range(len(self.param_groups)))):
            raise ValueError(
                f"the state dict is not that of this Optax optimizer: it has {sorted(map(str, unknown))}"
            )
        for position, group in enumerate(self.param_groups):
            saved = state.get(_state_key(position))
            if saved is not None:
                saved.update({path: factories.as_tensor(value) for path, value in saved.items()})
                found = {path: tuple(tensor.shape) for path, tensor in saved.items()}
                expected = {slot.path: slot.shape for slot in self._slots(group)}
                for path in {**expected, **found}:
                    if found.get(path) != expected.get(path):
                        raise ValueError(
                            f"the state dict is for another transformation or other parameters: {path} has "
                            f"shape {found.get(path)} there, and {expected.get(path)} here"
                        )
        super().load_state_dict({**state_dict, "state": state})


def _on_plain_parameters(transformation: Any) -> Any:
    """`optax.lookahead` wants a pair of parameters. The model has the fast ones, and the state the slow."""
    import optax

    if not getattr(transformation.update, "__qualname__", "").startswith("lookahead."):
        return transformation

    def init(fast: Any) -> Any:
        return transformation.init(optax.LookaheadParams.init_synced(fast)), fast

    def update(gradients: Any, state: Any, fast: Any, **extra: Any) -> Any:
        inner, slow = state
        updates, inner = transformation.update(gradients, inner, optax.LookaheadParams(fast, slow), **extra)
        return updates.fast, (inner, optax.apply_updates(slow, updates.slow))

    return optax.GradientTransformation(init, update)


def _state_key(position: int) -> str:
    return f"group {position}"


def _names(group: ParamGroup) -> _Names:
    return tuple(group.data.get("param_names") or range(len(group["params"])))


def _describe(transformation: Any, parameters: dict[Any, Any]) -> tuple[list[_Slot], Any]:
    """What each array of the state is, and the tree that they form."""
    state = jax.eval_shape(transformation.init, parameters)

    def is_by_name(node: Any) -> bool:
        return isinstance(node, dict) and node.keys() == parameters.keys()

    def is_injecting(node: Any) -> bool:
        return isinstance(getattr(node, "hyperparams", None), dict)

    def found(test: Callable[[Any], bool]) -> list[tuple[Any, Any]]:
        return [each for each in jax.tree.leaves_with_path(state, is_leaf=test) if test(each[1])]

    by_name = {path for path, _ in found(is_by_name)}
    injected = {
        (*path, jax.tree_util.GetAttrKey("hyperparams"), jax.tree_util.DictKey(name)): name
        for path, node in found(is_injecting)
        for name, value in node.hyperparams.items()
        if name not in getattr(node, "hyperparams_states", ())
        and getattr(value, "shape", None) == ()
        and jnp.issubdtype(value.dtype, jnp.floating)
    }
    uses = Counter(injected.values())

    def slot(path: Any, array: Any) -> _Slot:
        text = jax.tree_util.keystr(path, simple=True, separator=".")
        owner = next((step.key for at, step in enumerate(path) if path[:at] in by_name), None)
        name = injected.get(path)
        setting = name and (text if uses[name] > 1 else "lr" if name == "learning_rate" else name)
        accumulates = any(getattr(step, "name", None) in _ACCUMULATORS for step in path)
        return _Slot(text, jax.eval_shape(storable, array).shape, array.dtype, owner, accumulates, setting)

    leaves, tree = jax.tree.flatten_with_path(state)
    return [slot(*each) for each in leaves], tree


def _start(transformation: Any, names: _Names, only_settings: bool, arrays: Sequence[Any]) -> Any:
    """The first state by path, or its injected numbers by their keys in the group."""
    parameters = dict(zip(names, arrays))
    slots, _ = _describe(transformation, parameters)
    state = [storable(jnp.asarray(array)) for array in jax.tree.leaves(transformation.init(parameters))]
    if only_settings:
        return {slot.setting: array for slot, array in zip(slots, state) if slot.setting}, {}
    return {slot.path: array for slot, array in zip(slots, state)}, {}


def _step(
    transformation: Any,
    names: _Names,
    present: Sequence[bool],
    arrays: Sequence[Any],
    settings: Mapping[str, Any],
    /,
    **extra: Any,
) -> Any:
    """`arrays` are the parameters, the state and the gradients that are present."""
    import optax

    rest = iter(arrays)
    parameters = {name: next(rest) for name in names}
    slots, tree = _describe(transformation, parameters)
    old = [restored(next(rest), slot.dtype) for slot in slots]
    old = [jnp.asarray(settings[s.setting], s.dtype) if s.setting else array for s, array in zip(slots, old)]
    gradients = {
        name: next(rest) if has else jnp.zeros_like(parameters[name]) for name, has in zip(names, present)
    }
    updates, state = transformation.update(gradients, tree.unflatten(old), parameters, **extra)
    stepped = optax.apply_updates(parameters, updates)
    new = [stepped[name] for name in names] + [
        storable(jnp.asarray(each)) for each in tree.flatten_up_to(state)
    ]
    # A parameter with no gradient sits out the step with its own state, unless earlier ones are waiting.
    absent = {name for name, has in zip(names, present) if not has}
    gathered = [(slot.owner, array.any()) for slot, array in zip(slots, old) if slot.accumulates]
    waiting = {name: [flag for owner, flag in gathered if owner in (name, None)] for name in absent}
    changes = {}
    for at, owner in enumerate([*names, *(slot.owner for slot in slots)]):
        if owner not in absent:
            changes[at] = new[at]
        elif waiting[owner]:
            changes[at] = jnp.where(jnp.stack(waiting[owner]).any(), new[at], arrays[at])
    return None, changes
