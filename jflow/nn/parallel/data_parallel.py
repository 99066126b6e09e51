"""Splitting each batch over the GPUs of one process."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jflow.core import functions, trees
from jflow.core.tensor import Tensor
from jflow.engine import devices
from jflow.engine.devices import device as Device
from jflow.engine.placements import placement, split
from jflow.nn.modules.module import Module
from jflow.nn.parallel.inputs import map_tensors, moved
from jflow.parallel.each_device import EachDevice
from jflow.parallel.mapping import Cut, run_mapped


def _gpu(given: int | str | Device) -> int:
    found = Device(given)
    if found.type != "cuda":
        raise ValueError(f"DataParallel runs on GPUs, not on {found}")
    return found.index


class DataParallel(Module):
    """Runs `module` on a chunk of the batch on each GPU, and joins the results on `output_device`.

    The module stays on the first of `device_ids`, and gets the sum of the chunks' gradients. As in PyTorch,
    its buffers follow the first chunk alone. Without a GPU, it is only called.
    """

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[int | str | Device] | None = None,
        output_device: int | str | Device | None = None,
        dim: int = 0,
    ) -> None:
        super().__init__()
        self.module, self.dim = module, dim
        present = [index for index, found in enumerate(devices.backend()["cuda"]) if found is not None]
        self.device_ids = [*map(_gpu, present if device_ids is None else device_ids)] if present else []
        if not present:
            return
        if not self.device_ids or len(set(self.device_ids).intersection(present)) < len(self.device_ids):
            raise ValueError(f"device_ids must be some of the GPUs {present}, once each, not {device_ids}")
        self.src_device_obj = Device("cuda", self.device_ids[0])
        output = self.src_device_obj if output_device is None else output_device
        self.output_device = -1 if output == -1 or Device(output) is devices.CPU else _gpu(output)
        if len(self.device_ids) == 1:
            module.to(self.src_device_obj)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        """Every tensor among the arguments is cut along `dim`, as `Tensor.chunk` does."""
        if not self.device_ids:
            return self.module(*inputs, **kwargs)
        home, tree = self.src_device_obj, (inputs, kwargs)
        for tensor in (*self.module.parameters(), *self.module.buffers()):
            if tensor.device is not home:
                raise RuntimeError(
                    f"the module's parameters and buffers must be on {home}, the first of device_ids, "
                    f"but one is on {tensor.device}; call .to('{home}')"
                )
        if len(self.device_ids) == 1:
            return self._call(*moved(tree, home))
        size, count, rest = self._chunks(tree)
        parts = []
        if rest:  # a program of its own, which goes first to see the buffers as they are now
            last = map_tensors(lambda tensor: tensor.narrow(self.dim, size * count, rest), tree)
            parts.append(self._run(last, self.device_ids[count : count + 1], "undo"))
            tree = map_tensors(lambda tensor: tensor.narrow(self.dim, 0, size * count), tree)
        return self._joined([self._run(tree, self.device_ids[:count], "first"), *parts])

    def _call(self, inputs: Any, kwargs: Any) -> Any:
        return self.module(*inputs, **kwargs)

    def _chunks(self, tree: Any) -> tuple[int, int, int]:
        """The size of a whole chunk, how many there are, and the size of a smaller one after them."""
        leaves: list[Any] = []
        trees.flatten(tree, leaves)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if not all(-tensor.ndim <= self.dim < tensor.ndim for tensor in tensors):
            raise RuntimeError(
                f"DataParallel cuts every tensor along dimension {self.dim}, which one of "
                f"{[tensor._spec for tensor in tensors]} lacks; pass a number, or make it a buffer"
            )
        totals = {tensor.size(self.dim) for tensor in tensors}
        if not any(totals):
            return 0, len(self.device_ids) if leaves else 1, 0
        if len(totals) == 1 or not any(total % len(self.device_ids) for total in totals):
            size = -(-max(totals) // len(self.device_ids))
            return size, *divmod(max(totals), size)
        raise RuntimeError(
            f"tensors of the different sizes {sorted(totals)} along dimension {self.dim} must each divide "
            f"among the {len(self.device_ids)} devices; make what is not part of the batch a buffer"
        )

    def _run(self, tree: Any, ids: Sequence[int], divergent: str) -> Any:
        def as_row(result: Tensor) -> Tensor:
            return result if result.ndim else result.unsqueeze(0)

        def replica(*arguments: Any) -> Any:
            arguments = map_tensors(lambda piece: piece.to(self.src_device_obj, copy=True), arguments)
            return map_tensors(as_row, self._call(*arguments))

        level = EachDevice("DataParallel", placement("cuda", ids), divergent, communicates=False)
        return run_mapped(level, replica, tree, Cut(split(self.dim)), Cut(split(self.dim)))

    def _joined(self, parts: list[Any]) -> Any:
        target = devices.CPU if self.output_device == -1 else Device("cuda", self.output_device)
        leaves: list[list[Any]] = [[] for _ in parts]
        shapes = set(map(trees.flatten, parts, leaves))
        if len(shapes) > 1:
            raise RuntimeError("the module's results must nest in the same way for chunks of every size")

        def join(first: Any, *others: Any) -> Any:
            if not isinstance(first, Tensor):
                return first
            local = [each.to_local(copy=True).to(target) for each in (first, *others)]
            return functions.cat(local, self.dim) if others else local[0]

        return trees.unflatten(shapes.pop(), map(join, *leaves))
