"""A versioned SQLite file that many processes share, and that may be missing, read-only or damaged."""

import contextlib
import sqlite3
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelpool.errors import KernelpoolError
from kernelpool.files import refuse_newer, set_aside
from kernelpool.home import home

_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class StoreError(KernelpoolError):
    """A store cannot be read or written."""


@dataclass(frozen=True)
class Database:
    name: str
    version: int
    schema: str
    wait_seconds: float = 60
    is_precious: bool = True  # worth waiting for the disk on every write

    @property
    def path(self) -> Path:
        return home() / self.name

    def read(self, query: str, *values: object) -> list[Any]:
        if not self.path.is_file():
            return []
        try:
            with contextlib.closing(sqlite3.connect(self.path, timeout=self.wait_seconds)) as connection:
                return connection.execute(query, values).fetchall() if self._has_tables(connection) else []
        except sqlite3.Error as error:
            self._set_aside_or_raise(error)
            return []

    def count(self, table: str) -> int:
        return sum(count for (count,) in self.read(f"SELECT count(*) FROM {table}"))

    def write(self, statement: str, rows: Iterable[Sequence[object]]) -> None:
        """All of the rows or none."""
        rows = list(rows)
        for _ in range(2):
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                return self._write(statement, rows)
            except (sqlite3.Error, OSError) as error:
                self._set_aside_or_raise(error)
        raise StoreError(f"{self.path} is damaged and cannot be replaced")

    def _write(self, statement: str, rows: list[Sequence[object]]) -> None:
        connection = sqlite3.connect(self.path, timeout=self.wait_seconds, isolation_level=None)
        with contextlib.closing(connection):
            if not self.is_precious:
                connection.execute("PRAGMA synchronous = OFF")
            connection.execute("BEGIN IMMEDIATE")
            if not self._has_tables(connection):
                connection.execute(self.schema)
                connection.execute(f"PRAGMA user_version = {self.version}")
            connection.executemany(statement, rows)
            connection.execute("COMMIT")

    def _has_tables(self, connection: sqlite3.Connection) -> bool:
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        refuse_newer(self.path, version, self.version, StoreError)
        return bool(version)

    def _set_aside_or_raise(self, error: Exception) -> None:
        if getattr(error, "sqlite_errorcode", 0) & 0xFF not in _DAMAGE:
            raise StoreError(f"{self.path}: {error}") from None
        set_aside(self.path, error)
