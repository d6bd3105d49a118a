"""Writes objects as JSON and arrays by a declared schema, and builds them again through their constructors."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from functools import cached_property
from hashlib import blake2b
from inspect import Parameter, signature
from math import isfinite
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import numpy as np
import torch
from torch import Tensor, nn

from dcgl.diagnostics import Span
from dcgl.store.archive import Arrays, Json, UnreadableError
from dcgl.store.digests import has_default

_DTYPES = {name: getattr(torch, name) for name in ("float64", "float32", "int64", "int32", "int16", "uint8", "bool")}


class NotStorableError(Exception):
    """Says what a fit holds that the schema has no place for."""


class Record:
    """How the objects of one class are stored: under a tag, with a field for each argument of the constructor."""

    def __init__(
        self, tag: str, cls: type, names: str, build: Callable[..., Any] | None = None, **readers: Callable[[Any], Any]
    ) -> None:
        """`names` lists the fields, as `field=argument` where the two differ. A `span` argument is never stored.

        `build` stands in for the constructor. An argument is read from the attribute of its name, or by its `reader`.
        """
        self.tag, self.cls, self.build, self.readers = tag, cls, build or cls, readers
        self.arguments = {name.split("=")[0]: name.split("=")[-1] for name in names.split()}

    @classmethod
    def of_every_field(cls, dataclass: type) -> "Record":
        """The record that follows a dataclass as it is today. It suits the cache, which no other version reads."""
        return cls(dataclass.__name__, dataclass, " ".join(field.name for field in fields(dataclass) if field.init))

    @cached_property
    def parameters(self) -> Mapping[str, Parameter]:
        return signature(self.build).parameters

    @cached_property
    def annotations(self) -> dict[str, Any]:
        return get_type_hints(self.cls.__init__ if self.build is self.cls else self.build)  # type: ignore[misc]

    def fields_of(self, value: Any) -> dict[str, Any]:
        """The value of each field. An argument that has no field must be at its default, or it would be lost."""
        for name in self.parameters.keys() - {"span", *self.arguments.values()}:
            if not (is_dataclass(value) and has_default(value, name)):
                raise NotStorableError(f"the {name} of a {self.cls.__name__}")
        return {
            field: self.readers[name](value) if name in self.readers else getattr(value, name)
            for field, name in self.arguments.items()
        }


class Writer:
    """Gathers `objects` and `arrays`. Each object is written once, after all that it holds."""

    def __init__(self, schema: Iterable[Record]) -> None:
        self.objects: list[Json] = []
        self.arrays: Arrays = {}
        self._records = {record.cls: record for record in schema}
        self._written: dict[int, tuple[int, object]] = {}
        """By identity, each object's index, and the object itself so that its identity is not used again."""
        self._array_names: dict[object, str] = {}

    def write(self, value: Any) -> Json:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, str | int | float):
            return scalar(value)
        if isinstance(value, Mapping | nn.ModuleDict):
            return {"map": [[self.write(key), self.write(item)] for key, item in value.items()]}
        if isinstance(value, frozenset):
            value = sorted(value)
        if isinstance(value, list | tuple | nn.ModuleList | nn.ParameterList):
            return [self.write(item) for item in value]
        if id(value) not in self._written:
            self.objects.append(self._array(value) if isinstance(value, Tensor) else self._object(value))
            self._written[id(value)] = len(self.objects) - 1, value
        return {"ref": self._written[id(value)][0]}

    def _object(self, value: Any) -> Json:
        if (record := self._records.get(type(value))) is None:
            raise NotStorableError(f"a {type(value).__name__}")
        return {"type": record.tag} | {name: self.write(item) for name, item in record.fields_of(value).items()}

    def _array(self, tensor: Tensor) -> Json:
        """The strides are kept, since they decide how sums are rounded. Equal arrays are written once."""
        cells = tensor.detach().cpu()[tuple(slice(None if stride else 1) for stride in tensor.stride())]
        if cells.dtype == torch.float64 and torch.equal(cells.float().double(), cells):
            cells = cells.float()
        array = cells.numpy().copy(order="C")
        content = array.dtype, array.shape, blake2b(array.tobytes()).digest()
        name = self._array_names.setdefault(content, str(len(self.arrays)))
        self.arrays[name] = array
        dtype = str(tensor.dtype).removeprefix("torch.")
        return {"type": "array", "name": name, "dtype": dtype, "shape": tensor.shape, "strides": tensor.stride()}


def scalar(value: str | float | None) -> Json:
    """A plain value as strict JSON, which has no infinity."""
    return {"float": str(value)} if isinstance(value, float) and not isfinite(value) else value


class Reader:
    """Builds the objects of a document in order. Each field must suit the annotation of its argument."""

    def __init__(self, schema: Iterable[Record], arrays: Arrays, span: Span, device: torch.device) -> None:
        """Every place in the model comes back as `span`, and every tensor on `device`."""
        self._records = {record.tag: record for record in schema}
        self._arrays, self._span, self._device = arrays, span, device
        self._built: list[Any] = []

    def read(self, objects: Sequence[Json], root: Json, annotation: Any) -> Any:
        for description in objects:
            stored = dict(description)
            tag = stored.pop("type")
            self._built.append(self._array(**stored) if tag == "array" else self._object(tag, stored))
        return self._value(root, annotation)

    def _object(self, tag: str, stored: dict[str, Json]) -> Any:
        if (record := self._records.get(tag)) is None:
            raise UnreadableError(f"holds a `{tag}`, which this version of dcgl does not know")
        arguments = {"span": self._span} if "span" in record.parameters else {}
        for field, tree in stored.items():
            if (name := record.arguments.get(field)) is None:
                raise UnreadableError(f"gives a `{tag}` the field `{field}`, which this version of dcgl does not know")
            try:
                arguments[name] = self._value(tree, record.annotations[name])
            except TypeError:
                raise UnreadableError(f"is damaged: the `{field}` of a `{tag}` is of the wrong kind") from None
        for field, name in record.arguments.items():
            if name not in arguments and record.parameters[name].default is Parameter.empty:
                raise UnreadableError(f"is damaged: a `{tag}` lacks its `{field}`")
        return record.build(**arguments)

    def _array(self, name: str, dtype: str, shape: list[int], strides: list[int]) -> Tensor:
        cells = torch.tensor(self._arrays[name], device=self._device)
        tensor = torch.empty_strided(cells.shape, strides, dtype=_DTYPES[dtype], device=self._device)
        return tensor.copy_(cells).expand(shape)

    def _value(self, tree: Json, annotation: Any) -> Any:
        """The value that a tree stands for. Raises TypeError if it is not of the annotated type."""
        kind = get_origin(annotation) or annotation
        parts = get_args(annotation)
        if kind in (Union, UnionType):
            for part in parts[:-1]:
                try:
                    return self._value(tree, part)
                except TypeError:
                    continue
            return self._value(tree, parts[-1])
        kind = {Any: object, Literal: str, float: float | int}.get(kind, kind)
        match tree:
            case list() if kind is tuple and parts and parts[-1] is not Ellipsis:
                if len(tree) != len(parts):
                    raise TypeError
                value: Any = tuple(map(self._value, tree, parts))
            case list():
                container: Any = kind if kind in (list, frozenset) else tuple
                value = container(self._value(item, parts[0] if parts else Any) for item in tree)
            case {"map": pairs}:
                keys, items = parts if len(parts) == 2 else (Any, Any)
                value = {self._value(key, keys): self._value(item, items) for key, item in pairs}
            case {"ref": index}:
                value = self._built[index]
            case {"float": text}:
                value = float(text)
            case _:
                value = tree
        if not isinstance(value, kind):
            raise TypeError
        return value
