"""Works on the tensors of units. A field with `LIST` as its metadata has a last axis of its own."""

from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass, replace
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

T = TypeVar("T")

LIST = {"axes": 1}


def device_of(*groups: Mapping[str, Tensor]) -> torch.device:
    """The device of the first of these tensors, or the CPU if there is none."""
    return next((tensor.device for group in groups for tensor in group.values()), torch.device("cpu"))


@cache
def torch_on(device: torch.device) -> SimpleNamespace:
    """torch as the array library of `dcgl.model.arithmetic`, making its constants on this device."""
    return SimpleNamespace(**vars(torch) | {"asarray": partial(torch.asarray, device=device)})


def pick(table: Tensor, index: Tensor) -> Tensor:
    """An entry of the table's last axis, with the index broadcast against its other axes."""
    shape = np.broadcast_shapes(table.shape[:-1], index.shape)
    return table.expand(*shape, -1).gather(-1, index.expand(shape)[..., None])[..., 0]


def piece_of(ends: Tensor, at: Tensor) -> Tensor:
    """Which piece between rising ends each point is in or beyond. The ends are along the last axis."""
    inner = ends[(None,) * (at.ndim + 1 - ends.ndim)].movedim(-1, 0)[1:-1]
    # Along a leading axis and in bytes, the count is several times quicker.
    return (inner < at).sum(0, dtype=torch.uint8 if len(inner) < 256 else torch.long).long()


def limited(raw: Tensor, limit: float) -> Tensor:
    """`limit * tanh(raw / limit)`, by the sigmoid, which is much the quicker."""
    return (raw * (2 / limit)).sigmoid_().mul(2 * limit).sub_(limit)


def with_gradient_of(surrogate: Tensor, value: Tensor) -> Tensor:
    """The value, whose gradient is that of the surrogate."""
    return value.detach() + (surrogate - surrogate.detach()).nan_to_num(0, 0, 0)


def mapped(whole: T, change: Callable[[Tensor, int], Tensor], axes: int = 0) -> T:
    """A unit with each of its tensors changed. `change` also gets how many of the last axes are the tensor's own."""
    item: Any = whole
    if isinstance(item, Tensor):
        item = change(item, axes)
    elif isinstance(item, tuple):
        item = tuple(mapped(part, change, axes) for part in item)
    elif is_dataclass(item) and not isinstance(item, type):
        inner = {x.name: mapped(getattr(item, x.name), change, axes + x.metadata.get("axes", 0)) for x in fields(item)}
        item = replace(item, **inner)
    return item


def device_within(unit: object) -> torch.device:
    """The device of a unit's first tensor."""
    devices: list[torch.device] = []

    def note(tensor: Tensor, _: int) -> Tensor:
        devices.append(tensor.device)
        return tensor

    mapped(unit, note)
    return devices[0]


def taken(unit: T, shape: torch.Size, places: Tensor) -> T:
    """The unit at some places of its flattened shape."""

    def take(tensor: Tensor, axes: int) -> Tensor:
        trailing = tensor.shape[max(0, tensor.ndim - axes) :]
        if tensor.numel() == trailing.numel():
            return tensor.reshape(trailing)
        return tensor.expand(*shape, *trailing).reshape(-1, *trailing).index_select(0, places)

    return mapped(unit, take)
