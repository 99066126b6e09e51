"""`DistributedDataParallel`: each process trains its own copy of a model on its own part of the batch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, cast

from jflow.engine import devices
from jflow.engine.devices import device as Device
from jflow.engine.levels import stack
from jflow.engine.scope import threads
from jflow.nn.modules.module import Module, sharing_attributes
from jflow.nn.parallel.inputs import moved
from jflow.nn.parallel.replica import Replica
from jflow.parallel.groups import ProcessGroup, world

_BUCKET_MB = 25  # under the size from which malloc takes fresh pages for every block


class _Original:
    """`.module`. It gives way to a child that has the same name."""

    def __get__(self, wrapper: Any, owner: type | None = None) -> Any:
        return self if wrapper is None else wrapper._replica.module()


class DistributedDataParallel(Module):
    """`module`, whose gradients `backward()` averages over the ranks. All start from the first rank's values.

    The result is an instance of the module's class and shares every attribute with it, so names in a state
    dict have no prefix. docs/data-parallel.md describes the arguments.
    """

    __slots__ = ()
    module = _Original()
    _replica: Replica
    _input_device: Device | None

    def __init_subclass__(cls) -> None:
        """The user's own, which may register models, must not hear of the generated class."""

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
        if "_wrapped" in vars(cls):  # the model's own code makes another of `type(self)`
            return cls.__bases__[1](*args, **kwargs)
        module = args[0] if args else kwargs.get("module")
        if not isinstance(module, Module):
            raise TypeError(f"DistributedDataParallel takes a jflow module, not {type(module).__name__}")
        return _twin(cls, module)

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[int | str | Device] | None = None,
        output_device: int | str | Device | None = None,
        dim: int = 0,
        broadcast_buffers: bool | None = True,
        init_sync: bool = True,
        process_group: ProcessGroup | None = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        check_reduction: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
        *,
        broadcast_parameters: bool = True,
        forward_sync_buffers: bool | None = None,
        bucket_size: int = 10,
        use_bucket: bool = True,
        bucket_cap_mb_list: Sequence[float] | None = None,
        batched_grad_copy: bool = False,
        skip_all_reduce_unused_params: bool = False,
        delay_all_reduce_named_params: object = None,
        param_to_hook_all_reduce: object = None,
        mixed_precision: None = None,
        device_mesh: None = None,
    ) -> None:
        module = self._wrapped
        if mixed_precision is not None:
            raise NotImplementedError("DistributedDataParallel takes no mixed_precision; use flow.autocast")
        if device_mesh is not None:
            raise NotImplementedError("DistributedDataParallel takes no device_mesh; pass a process_group")
        if any(parameter.is_global for parameter in module.parameters()):
            raise ValueError(
                "DistributedDataParallel takes local parameters. The gradients of global ones are summed "
                "over their placement already, so leave it out"
            )
        if not (bucket_cap_mb is None or bucket_cap_mb > 0):
            raise ValueError(f"bucket_cap_mb must be more than 0, not {bucket_cap_mb}")
        devices.expect_job()
        group = process_group or world()
        if group.rank() < 0:
            raise ValueError(f"only the ranks of process_group, {list(group.ranks)}, can wrap a model for it")
        has_buffers = broadcast_buffers is None or broadcast_buffers
        self._input_device = _input_device(module, device_ids, output_device)
        replica = Replica(
            module,
            group,
            sends_buffers=has_buffers if forward_sync_buffers is None else forward_sync_buffers,
            varies=find_unused_parameters and not static_graph,
            bucket_bytes=(bucket_cap_mb or _BUCKET_MB) * 2**20,
        )
        if not replica.is_alone:
            with_buffers = replica.sends_buffers or (init_sync and forward_sync_buffers is not None)
            replica.start(parameters=init_sync and broadcast_parameters, buffers=with_buffers)
        self._replica = replica.attached()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._input_device is not None:
            args, kwargs = moved((args, kwargs), self._input_device)
        if not threads.grad_enabled or self._replica.is_alone or stack.levels:
            return super().__call__(*args, **kwargs)
        self._replica.before_forward(self.training)
        result = super().__call__(*args, **kwargs)
        self._replica.after_forward(result)
        return result

    @property
    def require_backward_grad_sync(self) -> bool:
        """Whether gradients are averaged. It is enough that it holds in the forward pass, or the backward."""
        return self._replica.is_syncing

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, required: bool) -> None:
        self._replica.is_syncing = bool(required)

    @property
    def process_group(self) -> ProcessGroup:
        return self._replica.group

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """In the block, gradients add up on each rank. The first step after it averages their sums."""
        outer, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = outer

    def __reduce_ex__(self, protocol: object) -> Any:
        """Copying sends nothing, so one rank can do it alone."""
        return _restored, (type(self).__bases__[0], self._wrapped, self._replica.settings())


@cache
def _wrapper_class(wrapper: type, cls: Any) -> Any:
    members = {"__slots__": ("_wrapped",), "__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return type(cls)(cls.__name__, (wrapper, cls), members)


def _twin(wrapper: type, module: Any) -> Any:
    module = module._replica.module() if isinstance(module, DistributedDataParallel) else module
    state = object.__getstate__(module)
    slots = state[1] if isinstance(state, tuple) else {}  # a compiled module has some
    return sharing_attributes(
        module, _wrapper_class(wrapper, cast(Any, type(module))), slots | {"_wrapped": module}
    )


def _restored(wrapper: type, module: Module, settings: dict[str, Any]) -> Any:
    twin = _twin(wrapper, module)
    twin._replica = Replica(module, settings.pop("group") or world(), **settings).attached()
    return twin


def _input_device(module: Module, device_ids: Sequence[Any] | None, output_device: Any) -> Device | None:
    if device_ids is not None and len(device_ids) > 1:
        raise ValueError(
            f"a rank has one card, but device_ids is {device_ids}; start a process for each, "
            "or use nn.DataParallel"
        )
    found = {parameter.device for parameter in module.parameters()}
    for name, given in (
        ("device_ids", device_ids[0] if device_ids else None),
        ("output_device", output_device),
    ):
        if given is not None and found - {Device(given)}:
            raise ValueError(
                f"{name} names {Device(given)}, but the module is on {', '.join(sorted(map(str, found)))}; "
                f"move it there first, or leave {name} out"
            )
    return Device(device_ids[0]) if device_ids else None
