"""What `kernel add` has entered: a symbolic link for each, so that edits to a kernel take effect at once."""

import hashlib
from pathlib import Path

from kernelpool.errors import KernelpoolError
from kernelpool.runtime import catalogue


def link(path: Path) -> None:
    real = path.resolve()
    place = catalogue.added_folder() / f"{hashlib.sha256(bytes(real)).hexdigest()[:8]}-{real.name[-200:]}"
    place.parent.mkdir(parents=True, exist_ok=True)
    if not place.is_symlink():
        place.symlink_to(real)


def unlink(path: Path) -> None:
    added = {place: place.resolve() for place in catalogue.added_folder().glob("*") if place.is_symlink()}
    if path.resolve() not in added.values():
        raise KernelpoolError(
            f"{path} was not added; these were: {', '.join(map(str, added.values())) or 'none'}"
        )
    for place in [place for place, real in added.items() if real == path.resolve()]:
        place.unlink()
