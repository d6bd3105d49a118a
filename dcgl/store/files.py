"""Writing a file so that no reader, and no interruption, ever finds half of it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary file that takes the place and mode of `path` if the block ends well. A pipe or device is itself."""
    if path.exists() and not path.is_file():
        yield path
        return
    target = path.resolve()
    temporary = target.with_name(f".{target.name[:100]}.{os.urandom(6).hex()}")
    mode = target.stat().st_mode if target.exists() else None
    try:
        if mode is not None:
            temporary.touch(0o600)
        yield temporary
        if mode is not None:
            temporary.chmod(mode)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
