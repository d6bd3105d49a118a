"""Works on all the tensors of a unit at once. A field with `LIST` as its metadata has a last axis of its own."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

LIST = {"axes": 1}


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
