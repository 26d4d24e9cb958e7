"""How the workbench fails."""

from collections.abc import Iterator
from contextlib import contextmanager

from kernelpool.errors import KernelpoolError


class BinaryError(KernelpoolError):
    """A binary is damaged, or of a kind that cannot be read. `naming` adds the file."""


class AssemblyError(KernelpoolError):
    """A source did not assemble. The message already names its file, line and column."""


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """Around the import of a package that only an extra installs."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise KernelpoolError(f"{error.name} is missing; the `{extra}` extra installs it") from None


@contextmanager
def naming(name: object) -> Iterator[None]:
    """Put a file's name in front of what the readers, which see only bytes, found wrong with it."""
    try:
        yield
    except BinaryError as error:
        raise KernelpoolError(f"{name}: {error}") from None
