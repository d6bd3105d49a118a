"""Works on the tensors of units. A field with `LIST` as its metadata has a last axis of its own."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

T = TypeVar("T")

LIST = {"axes": 1}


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


def mapped(whole: T, change: Callable[[Tensor, int], Tensor], axes: int = 0) -> T:
    """`change` is given each tensor, and how many of its last axes are its own."""
    item: Any = whole
    if isinstance(item, Tensor):
        item = change(item, axes)
    elif isinstance(item, tuple):
        item = tuple(mapped(each, change, axes) for each in item)
    elif is_dataclass(item) and not isinstance(item, type):
        inner = {x.name: mapped(getattr(item, x.name), change, axes + x.metadata.get("axes", 0)) for x in fields(item)}
        item = replace(item, **inner)
    return item


def taken(unit: T, shape: torch.Size, places: Tensor) -> T:
    """The unit at some places of its flattened shape."""

    def take(each: Tensor, axes: int) -> Tensor:
        own = each.shape[max(0, each.ndim - axes) :]
        if each.numel() == own.numel():
            return each.reshape(own)
        return each.expand(*shape, *own).reshape(-1, *own).index_select(0, places)

    return mapped(unit, take)
