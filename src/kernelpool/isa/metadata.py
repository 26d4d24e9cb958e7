"""The metadata note as the YAML of an `.amdgpu_metadata` block, in the dialect that LLVM reads."""

import json
import re
from collections.abc import Iterator

from kernelpool.isa.errors import BinaryError

MOST_DEPTH = 32
_WORD = re.compile(r"\.?[A-Za-z_][\w.-]*", re.ASCII)
# LLVM reads these as something other than text, even in quotes.
_NOT_TEXT = re.compile(r"y|n|yes|no|on|off|true|false|null|\.?inf(inity)?|\.?nan|\.end_amdgpu_metadata", re.I)


def to_yaml(document: dict[str, object]) -> str:
    return "\n".join(["---", *_block(document, 0), "..."])


def _block(node: dict[str, object] | list[object], depth: int) -> Iterator[str]:
    if depth > MOST_DEPTH:
        raise BinaryError(f"corrupt: the metadata is nested deeper than {MOST_DEPTH}")
    if isinstance(node, dict):
        entries = [(f"{_scalar(key)}:", item) for key, item in node.items()]
    else:
        entries = [("-", item) for item in node]
    for head, item in entries:
        if not (isinstance(item, dict | list) and item):
            yield f"{head} {_scalar(item)}"
            continue
        lines = _block(item, depth + 1)
        yield f"- {next(lines)}" if head == "-" else head
        yield from (f"  {line}" for line in lines)


def _scalar(value: object) -> str:
    if isinstance(value, str):
        is_word = _WORD.fullmatch(value) and not _NOT_TEXT.fullmatch(value)
        return value if is_word else f"!str {json.dumps(value, ensure_ascii=False)}"
    if not isinstance(value, int | float | dict | list):
        raise BinaryError(f"the metadata holds a value that assembly cannot spell: {value!r:.40}")
    return json.dumps(value)
