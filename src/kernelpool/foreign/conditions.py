"""What a manifest leaves unsaid is taken as the narrowest claim.

The gate proves a kernel on one call for each problem. These conditions keep it from being handed a call of
the same problem that it has never seen, such as one with wider rows.
"""

import ast
import dataclasses
import functools
from collections.abc import Collection, Iterable, Iterator, Mapping

from kernelpool.manifest.expression import Facts, parse
from kernelpool.problem import DTYPE_BYTES, problem_type
from kernelpool.runtime.op import op_named
from kernelpool.runtime.site import example_site
from kernelpool.target import Target

STRIDED, UNALIGNED, LARGE, EVERYTHING = "strided", "unaligned", "large", "all"
_ANY_TARGET = Target("gfx950", "any", 256)


@functools.cache
def sample_facts(op: str) -> Facts:
    """Every fact that a call of the op can have, with its value in the first sample that has it."""
    samples = reversed(op_named(op).samples)
    return {
        name: value for problem in samples for name, value in example_site(problem, _ANY_TARGET).facts.items()
    }


def names_in(text: str) -> set[str]:
    """The facts and parameters that an expression uses."""
    nodes = list(ast.walk(parse(text)))
    parts = {id(node.func) for node in nodes if isinstance(node, ast.Call)}
    parts |= {id(node.value) for node in nodes if isinstance(node, ast.Attribute)}
    return {
        ast.unparse(node)
        for node in nodes
        if isinstance(node, ast.Name | ast.Attribute) and id(node) not in parts
    }


def optional_fields(op: str) -> dict[str, object]:
    """The fields of the op's problem that have a default, such as `bias`."""
    fields = dataclasses.fields(problem_type(op))
    return {field.name: field.default for field in fields if field.default is not dataclasses.MISSING}


def known_features(op: str) -> list[str]:
    return [*optional_fields(op), STRIDED, UNALIGNED, LARGE, EVERYTHING]


def target_condition(targets: Collection[str]) -> list[str]:
    kinds = {"vendor": [name for name in targets if name in ("amd", "nvidia", "cpu")]}
    kinds["arch"] = [name for name in targets if name not in kinds["vendor"]]
    return [" or ".join(_one_of(fact, names) for fact, names in kinds.items() if names)] if targets else []


def dtype_conditions(op: str, dtypes: Mapping[str, Collection[str]]) -> list[str]:
    return [_if_given(op, tensor, _one_of(f"{tensor}.dtype", names)) for tensor, names in dtypes.items()]


def unsaid(
    op: str, tensors: Iterable[str], mentioned: Collection[str], features: Collection[str]
) -> Iterator[str]:
    """`mentioned` are the facts that the manifest's own conditions and arguments use."""
    if EVERYTHING in features:
        return
    states_dtypes = any(name.endswith("dtype") for name in mentioned)
    choices = problem_type(op).choices
    for name, default in optional_fields(op).items():
        is_dtype = not DTYPE_BYTES.keys().isdisjoint(choices.get(name, ()))
        is_about_strides = name in ("sliced", "transposed") and STRIDED in features
        if not (name in mentioned or name in features or is_about_strides or (is_dtype and states_dtypes)):
            yield f"{name} == {default!r}" if default else f"not {name}"
    for tensor in tensors:
        parts = [] if STRIDED in features or "transposed" in features else _packed(op, tensor)
        parts += [] if UNALIGNED in features else [f"{tensor}.align % 16 == 0"]
        parts += [] if LARGE in features else [f"{tensor}.span < 1 << 31"]
        yield from (_if_given(op, tensor, part) for part in parts)


def _one_of(fact: str, names: Collection[str]) -> str:
    return f"{fact} == {next(iter(names))!r}" if len(names) == 1 else f"{fact} in {tuple(names)!r}"


def _if_given(op: str, tensor: str, condition: str) -> str:
    return f"not {tensor} or {condition}" if optional_fields(op).get(tensor) is False else condition


def _packed(op: str, tensor: str) -> list[str]:
    """No gaps, and the dimensions in the order that the op's own examples have them."""
    facts = sample_facts(op)
    axes = [axis for axis in range(8) if f"{tensor}.size{axis}" in facts]
    axes.sort(key=lambda axis: (facts[f"{tensor}.stride{axis}"], -axis))
    steps = [
        f"({tensor}.size{axis} == 1 or {tensor}.stride{axis} == "
        f"{' * '.join(f'{tensor}.size{inner}' for inner in axes[:position]) or 1})"
        for position, axis in enumerate(axes)
    ]
    return [" and ".join(steps)] if steps else []
