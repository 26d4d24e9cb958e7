"""File handling for state that many processes share and that must never be lost."""

import contextlib
import os
import time
import uuid
import warnings
from pathlib import Path

from kernelpool.errors import KernelpoolError, KernelpoolWarning


def refuse_newer(
    place: object, version: object, newest: int, error: type[KernelpoolError] = KernelpoolError
) -> None:
    """Every stored format is asked this before anything else in it is read."""
    if isinstance(version, int) and version > newest:
        raise error(f"{place} has format {version}, from a newer kernelpool; this one reads {newest}")


def write_atomically(path: Path, content: bytes) -> None:
    """Readers see the old file or the whole new one, whoever else is writing it. A link stays a link."""
    if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
        path.write_bytes(content)
        return
    real = Path(os.path.realpath(path))
    draft = real.with_name(f".{real.name}.{uuid.uuid4().hex}")
    try:
        draft.write_bytes(content)
        draft.replace(real)
    except OSError as error:  # which names the draft
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def set_aside(path: Path, cause: object) -> None:
    """Move a damaged file out of the way, keeping it for whoever wants to recover it."""
    kept = path.with_name(f"{path.name}.damaged-{time.time_ns()}")
    try:
        path.rename(kept)
        fate = f"set aside as {kept.name}"
    except OSError:  # read-only, or another process moved it first
        fate = "ignored"
    warnings.warn(f"{path} is damaged ({cause}) and was {fate}", KernelpoolWarning, stacklevel=2)
