"""CSV tables as people and spreadsheets really save them."""

import contextlib
import csv
import io
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from pathlib import Path

from kernelpool.errors import KernelpoolError

SEPARATORS = ",;\t|"
MOST_LINES_ABOVE_HEADER = 100
MOST_LINE_CHARACTERS = 1 << 20
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")
_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")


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
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            except csv.Error:
                continue
            if not is_header(set(columns := list(map(_name, cells)))):
                continue
            named = [name for name in columns if name]
            if len(set(named)) < len(named):
                raise KernelpoolError(f"{path}:{number}: a column name appears twice")
            return Header(number, separator, columns)
    return None


def read_rows(path: Path, header: Header, lines_below: Iterable[str]) -> Iterator[Row]:
    columns, name = header.columns, str(path)
    reader = csv.reader(lines_below, delimiter=header.separator, skipinitialspace=True)
    try:
        for raw in reader:
            cells = list(map(str.strip, raw))
            if "'" in "".join(cells):
                cells = list(map(_unquote, cells))
            if not any(cells) or _is_remark(cells):
                continue
            if (
                _name(cells[0]) == columns[0] and list(map(_name, cells)) == columns
            ):  # files joined end to end
                continue
            place = f"{name}:{header.line + reader.line_num}"
            if any(cells[len(columns) :]):
                raise KernelpoolError(f"{place}: {len(cells)} cells under {len(columns)} columns")
            named = dict(itertools.zip_longest(columns, cells[: len(columns)], fillvalue=""))
            named.pop("", None)
            yield Row(place, named)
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


def parse_time(name: str, text: str) -> float:
    """With a decimal point or a decimal comma. An empty cell is 0."""
    try:
        value = float(text.replace(",", ".") or 0)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise KernelpoolError(f"{name} is {text!r}, not a time")
    if _THOUSANDS.fullmatch(text):
        raise KernelpoolError(
            f"{name} is {text!r}, which may be thousands or a fraction; write it with no comma"
        )
    return value


def _is_remark(cells: Sequence[str]) -> bool:
    """A comment or a row of totals. A spreadsheet's error, such as #REF!, is data that has gone wrong."""
    if not cells[0].startswith("#"):
        return cells[0].lower() == "total"
    return not (any(cells[1:]) and re.fullmatch(r"#+|#[A-Z/0]+[!?]?", cells[0]))


def _name(cell: str) -> str:
    return "_".join(cell.lstrip("\ufeff").lower().split())


def _unquote(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(_FORMULA_STARTS) else cell
