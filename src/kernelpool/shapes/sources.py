"""Recognising a shape source by its content. Each is read once, from start to end, so a pipe will do."""

import difflib
import functools
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence, Set
from pathlib import Path
from typing import Any

from kernelpool.errors import KernelpoolError
from kernelpool.problem import Problem, ProblemError, parse_problem
from kernelpool.shapes import aiter, bundled, hipdnn, huggingface
from kernelpool.shapes.found import USUAL_TOKENS, Hints, ShapeList
from kernelpool.shapes.logs import read_log
from kernelpool.shapes.members import Members
from kernelpool.store import misses
from kernelpool.tables import (
    MOST_LINE_CHARACTERS,
    MOST_LINES_ABOVE_HEADER,
    Header,
    find_header,
    format_table,
    read_rows,
)

MISSED = "missed"  # names the record of calls that found no winner
MOST_JSON_CHARACTERS = 16 << 20
_OWN_COLUMNS = ("op", "sizes")
_NO_SOURCE = (
    "not a shape table (whose header has op,sizes or M,N,K, or is that of AITER's fmoe), "
    "a model's config, a hipDNN graph or a log with shapes in it"
)


def read_problems(
    paths: Iterable[str | Path],
    *,
    op: str | None = None,
    tp: int = 1,
    quant: str | None = None,
    tokens: Sequence[int] | None = None,
) -> ShapeList:
    """The problems in files, models' folders and bundled lists.

    `op` is for tables of bare M,N,K columns; `tp`, `quant` and `tokens` are for models.
    """
    hints = Hints(op and op.lower(), quant and quant.lower(), tp, tokens or USUAL_TOKENS)
    found = ShapeList()
    for path in map(Path, paths):
        name = str(path).lower()
        if path.is_dir():
            if not (path / "config.json").exists():
                raise KernelpoolError(
                    f"{path} is a folder with no config.json; name the shape files themselves"
                )
            _read_file(path / "config.json", hints, found)
        elif path.exists():
            _read_file(path, hints, found)
        elif name == MISSED:
            for problem in misses.everything():
                found.add(problem)
        elif name in bundled.tables():
            _read_file(bundled.tables()[name], hints, found)
        elif name in bundled.models():
            _read_document(name, bundled.models()[name], hints, found)
        else:
            alike = difflib.get_close_matches(path.name.lower(), [*bundled.tables(), *bundled.models()], n=1)
            advice = f"did you mean {alike[0]}?" if alike else "see kernelpool shapes --list"
            raise KernelpoolError(f"{path}: no such file, and no such bundled list; {advice}")
    return found


def format_problems(problems: Iterable[Problem]) -> str:
    return format_table(_OWN_COLUMNS, ((problem.op, problem.sizes) for problem in problems))


def _read_file(path: Path, hints: Hints, found: ShapeList) -> None:
    # What we read is ASCII, but a log's other lines, or a table's title, may hold any bytes.
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        rest = iter(functools.partial(file.readline, MOST_LINE_CHARACTERS), "")
        top = list(itertools.islice(rest, MOST_LINES_ABOVE_HEADER))
        if header := find_header(path, top, _is_header):
            _read_table(path, header, itertools.chain(top[header.line :], rest), hints, found)
            return
        complaint = _NO_SOURCE
        if next((line.lstrip() for line in top if line.strip()), "").startswith("{"):
            text = _join(top, rest)
            try:
                document = json.loads(text)
            except (ValueError, RecursionError) as error:  # unless it is a log with an object on each line
                is_cut = len(text) > MOST_JSON_CHARACTERS
                complaint = f"JSON over {MOST_JSON_CHARACTERS >> 20} MiB" if is_cut else f"bad JSON: {error}"
            else:
                if _read_document(str(path), _with_quantisation(path, document), hints, found):
                    return
        elif any("\0" in line for line in top[:1]):
            complaint = "not UTF-8 text; save it as UTF-8"
        if not read_log(path, itertools.chain(top, rest), hints, found):
            raise KernelpoolError(f"{path}: {complaint}")


def _join(top: list[str], rest: Iterator[str]) -> str:
    """Move lines into `top` until they exceed what JSON may take, and return them as one text."""
    size = sum(map(len, top))
    while size <= MOST_JSON_CHARACTERS and (line := next(rest, "")):
        top.append(line)
        size += len(line)
    return "".join(top)


def _with_quantisation(path: Path, document: dict[str, Any]) -> dict[str, Any]:
    """NVIDIA's ModelOpt leaves a model's config as it was, and says in a file beside it what it did."""
    beside = path.with_name("hf_quant_config.json")
    if document.get("quantization_config") or path.name != "config.json" or not beside.is_file():
        return document
    try:
        with beside.open("rb") as file:
            stored = json.loads(file.read(MOST_JSON_CHARACTERS))
        return {**document, "quantization_config": stored.get("quantization", stored)}
    except (ValueError, RecursionError, AttributeError) as error:
        raise KernelpoolError(f"{beside}: bad JSON: {error}") from None


def _read_document(place: str, document: dict[str, Any], hints: Hints, found: ShapeList) -> bool:
    try:
        if hipdnn.is_graph(document):
            hipdnn.read_graph(place, Members(document), found)
        elif huggingface.is_config(document):
            huggingface.read_config(place, Members(document), hints, found)
        else:
            return False
    except ProblemError as error:
        raise KernelpoolError(f"{place}: {error}") from None
    return True


def _is_header(columns: Set[str]) -> bool:
    kinds = (aiter.is_gemm_table, aiter.is_moe_table, aiter.is_delta_rule_table)
    return columns >= set(_OWN_COLUMNS) or any(is_kind(columns) for is_kind in kinds)


def _read_table(path: Path, header: Header, lines: Iterator[str], hints: Hints, found: ShapeList) -> None:
    columns = set(header.columns)
    if aiter.is_delta_rule_table(columns):
        raise KernelpoolError(
            f"{path}: a table for AITER's gated delta rule (chunk_gdn), for which there is no op"
        )
    is_own, is_moe, name = columns >= set(_OWN_COLUMNS), aiter.is_moe_table(columns), path.name
    for row in read_rows(path, header, lines):
        if is_own:
            found.read(row.place, parse_problem, row.cells["op"], row.cells["sizes"])
        elif is_moe:
            found.read(row.place, aiter.moe_problem, row.cells)
        else:
            found.read(row.place, aiter.gemm_problem, row.cells, name, hints)
