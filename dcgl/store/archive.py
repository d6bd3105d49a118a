"""The file of a fit: safetensors, with a JSON document, its format's number and a checksum in the metadata."""

import hashlib
import json
from collections.abc import Mapping

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from dcgl.store.codec import Json

FORMAT = 1

Arrays = dict[str, np.ndarray]


class UnreadableError(Exception):
    """Says what is the matter with the file."""


def pack(document: Json, arrays: Arrays) -> bytes:
    """All goes under one key, since safetensors writes several in a random order."""
    sealed = {"format": FORMAT, "sha256": _checksum(document, arrays), "fit": document}
    return safetensors.numpy.save(arrays, {"dcgl": json.dumps(sealed, separators=(",", ":"))})


def unpack(content: bytes) -> tuple[Json, Arrays]:
    if content[8:9] != b"{":
        raise UnreadableError("is not a saved fit")
    try:
        arrays = safetensors.numpy.load(content)
    except (SafetensorError, KeyError):
        raise UnreadableError("is damaged or cut short") from None
    metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")]).get("__metadata__") or {}
    if "dcgl" not in metadata:
        raise UnreadableError("is damaged, or is not a saved fit")
    sealed = json.loads(metadata["dcgl"])
    if sealed["format"] != FORMAT:
        raise UnreadableError(f"has format {sealed['format']}, and this version of dcgl reads format {FORMAT}")
    if sealed["sha256"] != _checksum(sealed["fit"], arrays):
        raise UnreadableError("is damaged: its checksum does not match")
    return sealed["fit"], arrays


def _checksum(document: Json, arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(json.dumps(document).encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()
