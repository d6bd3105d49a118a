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
    text = json.dumps(document, separators=(",", ":"))
    return safetensors.numpy.save(arrays, {"dcgl_format": str(FORMAT), "fit": text, "sha256": _checksum(text, arrays)})


def unpack(content: bytes) -> tuple[Json, Arrays]:
    if content[8:9] != b"{":
        raise UnreadableError("is not a saved fit")
    try:
        arrays = safetensors.numpy.load(content)
    except (SafetensorError, KeyError):
        raise UnreadableError("is damaged or cut short") from None
    metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")]).get("__metadata__") or {}
    if "dcgl_format" not in metadata:
        raise UnreadableError("is damaged, or is not a saved fit")
    if metadata["dcgl_format"] != str(FORMAT):
        raise UnreadableError(f"has format {metadata['dcgl_format']}, and this version of dcgl reads format {FORMAT}")
    if metadata.get("sha256") != _checksum(metadata.get("fit", ""), arrays):
        raise UnreadableError("is damaged: its checksum does not match")
    return json.loads(metadata["fit"]), arrays


def _checksum(text: str, arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()
