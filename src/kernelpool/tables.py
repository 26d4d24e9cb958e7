"""CSV tables as people and spreadsheets really save them."""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from pathlib import Path

from kernelpool.errors import KernelpoolError

SEPARATORS = ",;\t|"
MOST_LINES_ABOVE_HEADER = 100
MOST_LINE_CHARACTERS = 1 << 20
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")


@dataclass(frozen=True)
class Header:
    line: int
    separator: str
    columns: list[str]  # lower case, with "_" for spaces


@dataclass(frozen=True)
class Row:
    place: str  # "file:line", for messages
    cells: dict[str, str]  # by lower-case column name; trimmed; "" where the row is short

    @contextlib.contextmanager
    def naming_errors(self) -> Iterator[None]:
        try:
            yield
        except KernelpoolError as error:
            raise KernelpoolError(f"{self.place}: {error}") from None


def read_lines(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        try:
            while line := file.readline(MOST_LINE_CHARACTERS):
                if len(line) == MOST_LINE_CHARACTERS:
                    raise KernelpoolError(f"{path}: a line is longer than {MOST_LINE_CHARACTERS} characters")
                yield line
        except UnicodeDecodeError:
            raise KernelpoolError(f"{path}: not UTF-8 text; save it as UTF-8") from None


def read_table(path: Path, is_header: Callable[[Set[str]], bool], expected: str) -> Iterator[Row]:
    """The rows below the first line whose column names satisfy `is_header`, which `expected` describes."""
    lines = read_lines(path)
    header = find_header(path, lines, is_header)
    if header is None:
        raise KernelpoolError(f"{path}: found no header line with {expected}")
    yield from read_rows(path, header, lines)


def find_header(path: Path, lines: Iterable[str], is_header: Callable[[Set[str]], bool]) -> Header | None:
    for number, line in enumerate(itertools.islice(lines, MOST_LINES_ABOVE_HEADER), start=1):
        for separator in SEPARATORS:
            try:
                columns = _names(next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
            except csv.Error:
                continue
            if not is_header(set(columns)):
                continue
            named = [name for name in columns if name]
            if len(set(named)) < len(named):
                raise KernelpoolError(f"{path}:{number}: a column name appears twice")
            return Header(number, separator, columns)
    return None


def read_rows(path: Path, header: Header, lines_below: Iterable[str]) -> Iterator[Row]:
    columns = header.columns
    reader = csv.reader(lines_below, delimiter=header.separator, skipinitialspace=True)
    try:
        for raw in reader:
            cells = [_unquote(cell.strip()) for cell in raw]
            if not any(cells) or _is_comment(cells):
                continue
            if _names(cells[:1]) == columns[:1] and _names(cells) == columns:  # files joined end to end
                continue
            place = f"{path}:{header.line + reader.line_num}"
            if any(cells[len(columns) :]):
                raise KernelpoolError(f"{place}: {len(cells)} cells under {len(columns)} columns")
            padded = itertools.chain(cells, itertools.repeat(""))
            yield Row(place, {name: cell for name, cell in zip(columns, padded, strict=False) if name})
    except csv.Error as error:
        raise KernelpoolError(f"{path}:{header.line + reader.line_num}: {error}") from None


def format_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """CSV in which no text can become a spreadsheet formula. `read_table` undoes the quoting."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(columns)
    for row in rows:
        writer.writerow(
            f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell for cell in row
        )
    return text.getvalue()


def _is_comment(cells: Sequence[str]) -> bool:
    is_spreadsheet_error = any(cells[1:]) and re.fullmatch(r"#+|#[A-Z/0]+[!?]?", cells[0])
    return cells[0].startswith("#") and not is_spreadsheet_error


def _names(cells: Sequence[str]) -> list[str]:
    return ["_".join(cell.lstrip("\ufeff").lower().split()) for cell in cells]


def _unquote(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(_FORMULA_STARTS) else cell
