"""A run's report as JSON for the cache, and back. Reading makes objects of the allowed classes alone."""

from array import array
from base64 import b64decode, b64encode
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from importlib import import_module
from typing import Any

Json = Any

_ALLOWED = ("dcgl.diagnostics", "dcgl.planner", "dcgl.report")
"""The modules and packages whose classes may be written and read."""
_SCALARS = {str, float, int, bool, type(None)}
_COLLECTIONS = {kind.__name__: kind for kind in (tuple, frozenset, set)}


class UnknownLayoutError(Exception):
    """A class that is not allowed here, or that no longer has the fields that were written."""


class Codec:
    """An object goes in `objects` once, however many others hold it."""

    def __init__(self, objects: Sequence[Json] = ()) -> None:
        self.objects = list(objects)
        self._places: dict[int, tuple[int, object]] = {}
        self._made: dict[int, object] = {}

    def encode(self, value: Any) -> Json:
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, dict):
            return {"keys": self._encode_all(list(value)), "values": self._encode_all(list(value.values()))}
        if type(value) is list or type(value) in _COLLECTIONS.values():
            return {type(value).__name__: self._encode_all(list(value))}
        if id(value) not in self._places:
            self.objects.append(self._describe(value))
            self._places[id(value)] = len(self.objects) - 1, value
        return {"object": self._places[id(value)][0]}

    def decode(self, tree: Json) -> Any:
        if not isinstance(tree, dict):
            return tree
        if "keys" in tree:
            return dict(zip(self._decode_all(tree["keys"]), self._decode_all(tree["values"]), strict=True))
        ((kind, content),) = tree.items()
        if kind != "object":
            return (list if kind == "list" else _COLLECTIONS[kind])(self._decode_all(content))
        if content not in self._made:
            self._made[content] = self._make(self.objects[content])
        return self._made[content]

    def _describe(self, value: Any) -> Json:
        if isinstance(value, array):
            return {"doubles": b64encode(value).decode()}
        class_name = self._name_of(type(value))
        names = [field.name for field in fields(value)] if is_dataclass(value) else vars(value)
        return {"class": class_name, "state": {name: self.encode(getattr(value, name)) for name in names}}

    def _make(self, description: Json) -> Any:
        if "doubles" in description:
            return array("d", b64decode(description["doubles"]))
        instance: Any = object.__new__(self._class_of(description["class"], list(description["state"])))
        for name, tree in description["state"].items():
            object.__setattr__(instance, name, self.decode(tree))
        return instance

    def _encode_all(self, items: list[Any]) -> Json:
        """A list of plain values, such as a column of a sweep, is written as it is."""
        kinds = set(map(type, items))
        if kinds <= _SCALARS:
            return items
        if kinds == {tuple} and {type(part) for item in items for part in item} <= _SCALARS:
            return {"tuples": items}
        return [self.encode(item) for item in items]

    def _decode_all(self, tree: Json) -> list[Any]:
        if isinstance(tree, dict):
            return [*map(tuple, tree["tuples"])]
        return [self.decode(item) for item in tree] if dict in set(map(type, tree)) else tree

    def _name_of(self, cls: type) -> str:
        name = f"{cls.__module__}:{cls.__qualname__}"
        if not self._allows(cls.__module__):
            raise UnknownLayoutError(f"a {name} cannot be stored")
        return name

    def _class_of(self, name: str, attributes: list[str]) -> type:
        module, _, base = name.partition(":")
        try:
            cls = vars(import_module(module)).get(base) if self._allows(module) else None
        except ModuleNotFoundError:
            cls = None
        if not isinstance(cls, type) or cls.__module__ != module:
            raise UnknownLayoutError(f"it names the class {name}, which dcgl does not store")
        expected = {field.name for field in fields(cls)} if is_dataclass(cls) else set(attributes)
        if set(attributes) != expected or any(attribute.startswith("__") for attribute in attributes):
            raise UnknownLayoutError(f"its {base} has other fields than this version's")
        return cls

    def _allows(self, module: str) -> bool:
        return any(f"{module}.".startswith(f"{allowed}.") for allowed in _ALLOWED)
