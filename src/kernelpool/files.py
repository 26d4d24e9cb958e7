"""File handling for state that many processes share and that must never be lost."""

import contextlib
import os
import shutil
import time
import uuid
import warnings
from pathlib import Path

from kernelpool.errors import KernelpoolError, KernelpoolWarning

_MARKED_BYTES = 4096


def refuse_newer(
    place: object, version: object, newest: int, error: type[KernelpoolError] = KernelpoolError
) -> None:
    """Every stored format is asked this before anything else in it is read."""
    if isinstance(version, int) and version > newest:
        raise error(f"{place} has format {version}, from a newer kernelpool; this one reads {newest}")


def require_room(path: Path, kind: str, mark: bytes) -> None:
    """Refuse, before any work is done, an output that cannot be written or that holds something else.

    A file of this `kind` has the lower-case `mark` near its start.
    """
    if path.is_dir():
        raise KernelpoolError(f"{path} is a folder, and the {kind} needs a file's name")
    if _is_stream(path):
        return
    if not os.access(folder := Path(os.path.realpath(path)).parent, os.W_OK) or not folder.is_dir():
        raise KernelpoolError(f"{path} cannot be written: its folder is missing or read-only")
    if path.exists() and path.stat().st_size:
        with path.open("rb") as file:
            if mark not in file.read(_MARKED_BYTES).lower():
                raise KernelpoolError(f"{path} exists and is not a {kind}, so it is not replaced")


def write_atomically(path: Path, content: bytes) -> None:
    """Readers see the old file or the whole new one, whoever else is writing it. Links and modes are kept."""
    if _is_stream(path):
        path.write_bytes(content)
        return
    real = Path(os.path.realpath(path))
    draft = real.with_name(f".{uuid.uuid4().hex}")
    try:
        draft.write_bytes(content)
        with contextlib.suppress(OSError):  # there is no old file, or the file system has no modes
            shutil.copymode(real, draft)
        draft.replace(real)
    except OSError as error:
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


def _is_stream(path: Path) -> bool:
    """Such as a pipe or /dev/stdout, which must be written to and never replaced."""
    return path.exists() and not path.is_file()
