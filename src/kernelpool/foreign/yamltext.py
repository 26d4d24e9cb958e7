"""YAML from a stranger: bounded in size and depth, and with the line of everything in it."""

from dataclasses import dataclass
from typing import Any

import yaml

from kernelpool.errors import ManifestError

MOST_CHARACTERS = 1 << 20
MOST_DEPTH = 32
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
Key = tuple[str | int, ...]


class _Loader(_LOADER):  # type: ignore[misc, valid-type]
    """It also reads `!str`, with which LLVM marks text that looks like something else."""


_Loader.add_constructor("!str", _Loader.construct_yaml_str)


@dataclass(frozen=True)
class Text:
    data: Any
    name: str
    lines: dict[Key, int]
    repeated: list[Key]  # keys given twice, of which YAML keeps the last in silence

    def place(self, *key: str | int) -> str:
        """`file:line` of the value, or of the nearest thing that holds it."""
        if not self.lines:  # it was given as Python objects
            return self.name
        while key not in self.lines:
            key = key[:-1]
        return f"{self.name}:{self.lines[key]}"


def parse(text: str, name: str, first_line: int = 1) -> Text:
    if len(text) > MOST_CHARACTERS:
        raise ManifestError(f"{name}: longer than the limit of {MOST_CHARACTERS} characters")
    loader = _Loader(text)
    try:
        depth = 0
        for event in yaml.parse(text, _LOADER):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MOST_DEPTH or isinstance(event, yaml.AliasEvent):
                fault = (
                    f"nested deeper than {MOST_DEPTH}"
                    if depth > MOST_DEPTH
                    else 'aliases are not allowed; quote a type such as "*bf16"'
                )
                line = first_line + (event.start_mark.line if event.start_mark else 0)
                raise ManifestError(f"{name}:{line}: {fault}")
        root = loader.get_single_node()
        result = Text(None, name, {(): first_line}, [])
        _note_lines(root, (), result, first_line)
        return Text(root and loader.construct_document(root), name, result.lines, result.repeated)
    except yaml.MarkedYAMLError as error:
        line = first_line + (error.problem_mark.line if error.problem_mark else 0)
        raise ManifestError(f"{name}:{line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError, TypeError, KeyError, AttributeError, OverflowError) as error:
        raise ManifestError(f"{name}:{first_line}: not valid YAML: {' '.join(str(error).split())}") from None


def _note_lines(node: yaml.Node | None, key: Key, result: Text, first_line: int) -> None:
    children: list[tuple[str | int, yaml.Node, yaml.Node]] = []
    if isinstance(node, yaml.MappingNode):
        children = [(str(name.value), name, value) for name, value in node.value]
    elif isinstance(node, yaml.SequenceNode):
        children = [(index, item, item) for index, item in enumerate(node.value)]
    for step, start, child in children:
        if (*key, step) in result.lines:
            result.repeated.append((*key, step))
        result.lines[*key, step] = first_line + start.start_mark.line
        _note_lines(child, (*key, step), result, first_line)
