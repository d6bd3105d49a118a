"""Writing a file so that no reader, and no interruption, ever finds half of it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft that takes the file's place and mode if the block ends well. A pipe or a device is written as it is."""
    if path.exists() and not path.is_file():
        yield path
        return
    target = path.resolve()
    draft = target.with_name(f".{target.name[:100]}.{os.urandom(6).hex()}")
    mode = target.stat().st_mode if target.exists() else None
    try:
        if mode is not None:
            draft.touch(0o600)
        yield draft
        if mode is not None:
            draft.chmod(mode)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
