"""The cache's folder. Whatever goes wrong with it, the worst outcome is that an entry is not found."""

import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dcgl.store.files import replacing

DEFAULT_MEGABYTES = 1000
ABANDONED_SECONDS = 3600
"""The age at which a temporary file is taken to be that of a run that was killed."""

_ENTRY = re.compile(r"(\.)?[0-9a-f]{64}\.\w+(?(1)\.\w+)")


@dataclass(frozen=True)
class Cache:
    """Entries are named by a digest, written whole, and dropped in order of their last use."""

    folder: Path
    limit: int

    @classmethod
    def open(cls) -> "Cache | None":
        """None if it is given no room, or if there can be no folder that is the user's alone."""
        from platformdirs import user_cache_dir

        megabytes = os.environ.get("DCGL_CACHE_MB", "")
        if not (limit := 10**6 * (int(megabytes) if megabytes.isdecimal() else DEFAULT_MEGABYTES)):
            return None
        try:
            folder = Path(os.environ.get("DCGL_CACHE_DIR") or user_cache_dir("dcgl", appauthor=False)) / "entries"
            folder.mkdir(0o700, parents=True, exist_ok=True)
            status = folder.stat()
        except (OSError, RuntimeError):
            return None
        if hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o022):
            return None
        return cls(folder, limit)

    def read(self, name: str) -> bytes | None:
        with suppress(OSError):
            os.utime(self.folder / name)
        try:
            return (self.folder / name).read_bytes()
        except OSError:
            return None

    def write(self, name: str, content: bytes) -> None:
        if len(content) > self.limit:
            return
        with suppress(OSError):
            self._make_room(name, len(content))
            with replacing(self.folder / name) as temporary:
                temporary.touch(0o600)
                temporary.write_bytes(content)

    def _make_room(self, name: str, needed: int) -> None:
        entries = []
        for path in self.folder.iterdir():
            with suppress(FileNotFoundError):
                if _ENTRY.fullmatch(path.name) and path.name != name:
                    status = path.stat()
                    entries.append((status.st_mtime, status.st_size, path))
        for used, size, path in sorted(entries, reverse=True):
            needed += size
            if time.time() - used > ABANDONED_SECONDS if path.name.startswith(".") else needed > self.limit:
                path.unlink(missing_ok=True)
