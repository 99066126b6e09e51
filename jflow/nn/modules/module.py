"""The base class of layers and models."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from textwrap import indent
from typing import TYPE_CHECKING, Any, Self

from jflow.autograd import no_grad
from jflow.core import dtypes
from jflow.core.gradients import RemovableHandle
from jflow.core.tensor import Tensor
from jflow.engine import schedule
from jflow.engine.devices import device as Device
from jflow.engine.interrupts import uninterrupted
from jflow.engine.scope import threads
from jflow.nn.modules import state
from jflow.nn.modules.hooks import Hook, Hooks
from jflow.nn.modules.members import Members
from jflow.nn.parameter import Parameter
from jflow.nn.utils.gradients import clear_gradients

_REGISTRIES = ("_parameter_names", "_buffer_names", "_module_names")


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _is_inexact(dtype: dtypes.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


class _Once(dict[Tensor, Tensor]):
    """Converts each tensor once, so that tied buffers stay tied."""

    def __init__(self, convert: Callable[[Tensor], Tensor]) -> None:
        self.convert = convert

    def __call__(self, tensor: Tensor) -> Tensor:
        return self[tensor] if tensor in self else self.setdefault(tensor, self.convert(tensor))


class Module:
    """A layer or a model: assign parameters and modules in `__init__`, and write `forward`."""

    training: bool
    # Each registry lists names of `__dict__` in order, and whether each belongs in a state dict.
    _parameter_names: dict[str, bool]
    _buffer_names: dict[str, bool]
    _module_names: dict[str, bool]
    _module_hooks: Hooks

    if TYPE_CHECKING:  # at run time, a `__getattr__` would slow every attribute read
        forward: Callable[..., Any]

        def __getattr__(self, name: str) -> Any: ...
    else:

        def forward(self, *args: Any, **kwargs: Any) -> Any:
            """Compute the output. Call the module itself, so that its hooks run."""
            raise NotImplementedError(f"{type(self).__name__} does not define forward()")

    def __init__(self) -> None:
        vars(self).update({registry: {} for registry in _REGISTRIES}, training=True, _module_hooks=Hooks())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        scope = threads.scope
        if scope.in_module:
            return (
                self._module_hooks.call(self, args, kwargs)
                if self._module_hooks
                else self.forward(*args, **kwargs)
            )
        if self._parameter_names or self._module_names:  # a lone loss or activation begins no batch
            schedule.enter_module(self, self.training)
        try:
            scope.in_module = True
            return (
                self._module_hooks.call(self, args, kwargs)
                if self._module_hooks
                else self.forward(*args, **kwargs)
            )
        finally:
            scope.in_module = False

    # Members

    @property
    def _parameters(self) -> Members:
        return Members(vars(self), self._parameter_names)

    @property
    def _buffers(self) -> Members:
        return Members(vars(self), self._buffer_names)

    @property
    def _modules(self) -> Members:
        return Members(vars(self), self._module_names)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Add a parameter, or reserve its name with None."""
        self._register_member("_parameter_names", name, param, Parameter)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Add a tensor that moves with the module but is not trained. A persistent one is saved too."""
        self._register_member("_buffer_names", name, tensor, Tensor, persistent)

    def add_module(self, name: str, module: Module | None) -> None:
        """Add a child module."""
        self._register_member("_module_names", name, module, Module)

    register_module = add_module

    def _register_member(
        self, registry: str, name: str, value: Any, kind: Any, persistent: bool = True
    ) -> None:
        names = vars(self).get(registry)
        if names is None:
            raise AttributeError(f"call super().__init__() in {type(self).__name__} before setting {name!r}")
        if not isinstance(name, str):
            raise TypeError(f"a member's name must be a string, not {type(name).__name__}")
        if not name or "." in name:
            raise KeyError(f"a member's name cannot be empty or contain a dot, but got {name!r}")
        if name not in names and vars(self).get(name, getattr(type(self), name, None)) is not None:
            raise KeyError(f"attribute {name!r} already exists")
        if value is not None and not isinstance(value, kind):
            raise TypeError(f"{name!r} must be a {kind.__name__} or None, not {type(value).__name__}")
        if name not in names and name in vars(self):
            delattr(self, name)  # an empty slot, maybe of another kind
        names[name] = persistent
        vars(self)[name] = value

    def __setattr__(self, name: str, value: Any) -> None:
        attributes = vars(self)
        if name in attributes.get("_parameter_names", ()):
            self.register_parameter(name, value)
        elif isinstance(value, Parameter | Module):
            replaces_child = isinstance(value, Module) and name in attributes.get("_module_names", ())
            if name in attributes and not replaces_child:
                delattr(self, name)
            self.add_module(name, value) if isinstance(value, Module) else self.register_parameter(
                name, value
            )
        elif name in attributes.get("_module_names", ()):
            self.add_module(name, value)
        elif name in attributes.get("_buffer_names", ()):
            self.register_buffer(name, value, self._buffer_names[name])
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        for registry in _REGISTRIES:
            vars(self).get(registry, {}).pop(name, None)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        # A shallow copy has its own `__dict__`, so it needs its own lists of what is in there.
        vars(self).update(attributes, **{registry: dict(attributes[registry]) for registry in _REGISTRIES})

    def get_submodule(self, target: str) -> Module:
        """The descendant at a dotted path such as "layer1.0.conv1"."""
        module = self
        for name in target.split(".") if target else ():
            module = module._find_member(module._modules, name, "submodule")
        return module

    def set_submodule(self, target: str, module: Module, strict: bool = False) -> None:
        """Put `module` at a dotted path. With `strict`, there must be one there already."""
        path, _, name = target.rpartition(".")
        parent = self.get_submodule(path)
        if strict or hasattr(parent, name):
            parent.get_submodule(name)
        parent.add_module(name, module)

    def get_parameter(self, target: str) -> Parameter:
        """The parameter at a dotted path."""
        path, _, name = target.rpartition(".")
        owner = self.get_submodule(path)
        return owner._find_member(owner._parameters, name, "parameter")

    def get_buffer(self, target: str) -> Tensor:
        """The buffer at a dotted path."""
        path, _, name = target.rpartition(".")
        owner = self.get_submodule(path)
        return owner._find_member(owner._buffers, name, "buffer")

    def _find_member(self, members: Members, name: str, kind: str) -> Any:
        if members.get(name) is None:
            present = [other for other, member in members.items() if member is not None]
            raise AttributeError(f"{type(self).__name__} has no {kind} {name!r}; it has {present}")
        return members[name]

    # Walking the tree

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """Each direct child once, with its name."""
        return self._named_members("_module_names", "", recurse=False, remove_duplicate=True)

    def named_modules(
        self, memo: set[Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Module]]:
        """This module and all below it that are not in `memo`, parents first, with their dotted paths."""
        memo = set() if memo is None else memo
        if self in memo:
            return
        if remove_duplicate:
            memo.add(self)
        yield prefix, self
        for name in self._module_names:
            if (child := vars(self)[name]) is not None:
                yield from child.named_modules(memo, _joined(prefix, name), remove_duplicate)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """The parameters with their dotted paths. A tied one comes once."""
        return self._named_members("_parameter_names", prefix, recurse, remove_duplicate)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """The buffers with their dotted paths. A tied one comes once."""
        return self._named_members("_buffer_names", prefix, recurse, remove_duplicate)

    def _named_members(
        self, registry: str, prefix: str, recurse: bool, remove_duplicate: bool
    ) -> Iterator[tuple[str, Any]]:
        seen = {id(None)}
        for path, module in (
            self.named_modules(None, prefix, remove_duplicate) if recurse else [(prefix, self)]
        ):
            attributes = vars(module)
            for name in attributes[registry]:
                member = attributes[name]
                if id(member) not in seen:
                    if remove_duplicate:
                        seen.add(id(member))
                    yield _joined(path, name), member

    def children(self) -> Iterator[Module]:
        """Each direct child once."""
        return (child for _, child in self.named_children())

    def modules(self) -> Iterator[Module]:
        """This module and all below it, parents first."""
        return (module for _, module in self.named_modules())

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """Each parameter once."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """Each buffer once."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def apply(self, fn: Callable[[Module], object]) -> Self:
        """Call `fn` on every module of the tree, children first."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    # Training

    def train(self, mode: bool = True) -> Self:
        """Put the whole tree in training mode, or take it out."""
        if not isinstance(mode, bool):
            raise ValueError(f"the training mode must be True or False, not {mode!r}")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """Take the whole tree out of training mode."""
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or thaw every parameter."""
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop every parameter's gradient, or fill it with zeros."""
        clear_gradients(self.parameters(), set_to_none)

    # Devices and dtypes

    def _apply(self, convert: Callable[[Tensor], Tensor]) -> Self:
        """Convert every tensor. Parameters keep their identity, so optimizers and ties survive."""
        outermost = not isinstance(convert, _Once)
        convert = _Once(convert) if outermost else convert
        with uninterrupted(), no_grad():
            for child in self.children():
                child._apply(convert)
            for parameter in self.parameters(recurse=False):
                gradient = parameter.grad
                if (converted := convert(parameter)) is not parameter:
                    parameter.data = converted
                    parameter.grad = None if gradient is None else convert(gradient)
            buffers = self._buffers
            buffers.update({name: convert(buffer) for name, buffer in buffers.items() if buffer is not None})
            if outermost:
                schedule.run_pending()
        return self

    def to(
        self,
        *args: Any,
        device: Device | str | int | None = None,
        dtype: dtypes.dtype | None = None,
        non_blocking: bool = False,
        memory_format: object = None,
    ) -> Self:
        """Move to a device, cast the float and complex tensors to a dtype, or match a tensor in both."""
        for arg in args:
            if isinstance(arg, Tensor):
                device, dtype = arg.device, arg.dtype
            elif isinstance(arg, dtypes.dtype):
                dtype = arg
            elif not isinstance(arg, bool | None):  # a bool is `non_blocking`
                device = arg
        if dtype is not None and not _is_inexact(dtype):
            raise TypeError(
                f"Module.to takes a float or complex dtype, not {dtype}; Module.type casts to any"
            )
        return self._apply(
            lambda tensor: tensor.to(device=device, dtype=dtype if _is_inexact(tensor.dtype) else None)
        )

    def to_global(self, placement: Any = None, sbp: Any = None) -> Self:
        """Convert every parameter and buffer, as `Tensor.to_global` does."""
        return self._apply(lambda tensor: tensor.to_global(placement, sbp, copy=True))

    def to_local(self) -> Self:
        """Replace every global parameter and buffer by this process's part."""
        return self._apply(lambda tensor: tensor.to_local(copy=True) if tensor.is_global else tensor)

    def cuda(self, device: Device | str | int | None = None) -> Self:
        """Move to a GPU."""
        return self._apply(lambda tensor: tensor.cuda(device))

    def cpu(self) -> Self:
        """Move to the CPU."""
        return self.to("cpu")

    def type(self, dst_type: dtypes.dtype) -> Self:
        """Cast every tensor, the integer ones too."""
        return self._apply(lambda tensor: tensor.to(dst_type))

    def _cast_floats(self, dtype: dtypes.dtype) -> Self:
        return self._apply(lambda tensor: tensor.to(dtype) if tensor.dtype.is_floating_point else tensor)

    def half(self) -> Self:
        """Cast the float tensors to float16."""
        return self._cast_floats(dtypes.float16)

    def bfloat16(self) -> Self:
        """Cast the float tensors to bfloat16."""
        return self._cast_floats(dtypes.bfloat16)

    def float(self) -> Self:
        """Cast the float tensors to float32."""
        return self._cast_floats(dtypes.float32)

    def double(self) -> Self:
        """Cast the float tensors to float64."""
        return self._cast_floats(dtypes.float64)

    # State dicts

    def state_dict(
        self, destination: dict[str, Any] | None = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Any]:
        """The parameters and persistent buffers by dotted path, sharing storage with the module."""
        destination = OrderedDict() if destination is None else destination
        state.save(self, destination, prefix, keep_vars)
        return destination

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> state.IncompatibleKeys:
        """Copy in tensors or NumPy arrays, or with `assign` adopt them. A bad state dict changes nothing."""
        return state.Loader(state_dict, strict, assign).load(self)

    # Hooks

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args[, kwargs])` before `forward`. It may return new arguments."""
        return self._module_hooks.add(Hook("forward_pre", hook, with_kwargs), prepend)

    def register_forward_hook(
        self,
        hook: Callable[..., Any],
        *,
        prepend: bool = False,
        with_kwargs: bool = False,
        always_call: bool = False,
    ) -> RemovableHandle:
        """Call `hook(module, args[, kwargs], output)` after `forward`. It may return a new output."""
        return self._module_hooks.add(Hook("forward", hook, with_kwargs, always_call), prepend)

    def register_full_backward_pre_hook(
        self, hook: Callable[..., Any], prepend: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, grad_output)` when backward reaches the module. It may return new gradients."""
        return self._module_hooks.add(Hook("backward_pre", hook), prepend)

    def register_full_backward_hook(self, hook: Callable[..., Any], prepend: bool = False) -> RemovableHandle:
        """Call `hook(module, grad_input, grad_output)` in backward. It may return a new `grad_input`."""
        return self._module_hooks.add(Hook("backward", hook), prepend)

    register_backward_hook = register_full_backward_hook

    def register_state_dict_pre_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Call `hook(module, prefix, keep_vars)` before saving."""
        return self._module_hooks.add(Hook("save_pre", hook))

    def register_state_dict_post_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Call `hook(module, state_dict, prefix, metadata)` after saving. It may edit `state_dict`."""
        return self._module_hooks.add(Hook("save_post", hook))

    def register_load_state_dict_pre_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Call `hook(module, state_dict, prefix, metadata, strict, missing, unexpected, errors)` first."""
        return self._module_hooks.add(Hook("load_pre", hook))

    def register_load_state_dict_post_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Call `hook(module, incompatible_keys)` after loading. It may edit the two lists."""
        return self._module_hooks.add(Hook("load_post", hook))

    # Printing

    def extra_repr(self) -> str:
        """The settings that `repr` shows between the brackets."""
        return ""

    def _show_settings(self, *names: str) -> str:
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)

    def __repr__(self) -> str:
        lines = self.extra_repr().splitlines()
        if len(lines) <= 1 and not self._module_names:
            return f"{type(self).__name__}({''.join(lines)})"
        lines += [f"({name}): {child!r}" for name, child in self._modules.items()]
        body = indent("\n".join(lines), "  ")
        return f"{type(self).__name__}(\n{body}\n)"


def sharing_attributes(module: Module, cls: Any, slots: Mapping[str, Any]) -> Any:
    """An instance of `cls` that has one `__dict__` with `module`, and `slots` of its own."""
    twin = object.__new__(cls)
    for name, value in {"__dict__": vars(module), **slots}.items():
        object.__setattr__(twin, name, value)
    return twin
