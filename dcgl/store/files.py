"""Writing a file so that no reader, and no interruption, ever finds half of it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft that takes the file's place if the block ends well. A pipe or a device is written to as it is."""
    if path.exists() and not path.is_file():
        yield path
        return
    target = path.resolve()
    draft = target.with_name(f".{target.name[:100]}.{os.urandom(6).hex()}")
    try:
        if target.exists():
            draft.touch(target.stat().st_mode & 0o777 | 0o200)
        yield draft
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
