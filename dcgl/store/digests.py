"""Digests of what an answer depends on: files, values, and dcgl's own code."""

import hashlib
import json
import os
import sys
from contextlib import suppress
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from dcgl.diagnostics import Source, Span

ABSENT = "absent"


def of_value(value: Any) -> str:
    """Equal for values that say the same, wherever they were written. It may change with dcgl's source."""
    return hashlib.sha256(json.dumps(value, default=_meaning).encode()).hexdigest()


def _meaning(value: Any) -> Any:
    if isinstance(value, Span | Source):
        return None
    if is_dataclass(value):
        return [type(value).__name__, *(getattr(value, field.name) for field in fields(value) if field.compare)]
    return sorted(map(of_value, value)) if isinstance(value, set | frozenset) else str(value)


def has_default(value: Any, name: str) -> bool:
    """Whether a field of a dataclass has its default."""
    field = value.__dataclass_fields__[name]
    default = field.default if field.default_factory is MISSING else field.default_factory()
    return type(getattr(value, name)) is type(default) and getattr(value, name) == default


def can_be_reread(path: Path) -> bool:
    return os.path.isfile(path) and not os.path.abspath(path).startswith(("/dev/fd/", "/dev/stdin", "/proc/"))


def of_file(path: Path) -> str | None:
    """A digest of the file's content. None if it cannot be read, or not twice, as a pipe cannot."""
    if not can_be_reread(path):
        return None if os.path.exists(path) else ABSENT
    with suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return None


@cache
def of_code() -> str:
    """A digest of dcgl's source, grammar and library, and of the versions of Python and of every installed package."""
    digest = hashlib.sha256(sys.version.encode())
    for package in ("dcgl", "dcgl.grammar", "dcgl.stdlib"):
        for folder, inner, names in os.walk(import_module(package).__path__[0]):
            inner[:] = sorted(set(inner) - {"__pycache__", "node_modules"})
            for name in sorted(name for name in names if name.endswith((".py", ".lark", ".dcg"))):
                with open(os.path.join(folder, name), "rb") as file:
                    digest.update(name.encode() + file.read())
    installed: set[str] = set()
    for folder in sys.path:
        with suppress(OSError):
            installed.update(name for name in os.listdir(folder) if name.endswith((".dist-info", ".egg-info")))
    digest.update(repr(sorted(installed)).encode())
    return digest.hexdigest()
