"""An op in C: its problem struct, its facts, and its public functions."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from kernelpool.manifest.matcher import LAYOUT_SUFFIX
from kernelpool.ops.dense_forms import FORMS, Dense
from kernelpool.pack.c.expressions import Scope, literal_of, member_of
from kernelpool.problem import DTYPE_BYTES, problem_type
from kernelpool.runtime.op import op_named
from kernelpool.runtime.site import WIDEST_ALIGNMENT
from kernelpool.store.archive import code_of

_C_TYPES = {int: "int64_t", bool: "bool", str: "kp_word", float: "double"}
_KEYWORDS = {"static"}


def word_constant(word: str) -> str:
    return f"KP_{word.upper() or 'USUAL'}"


class Interface:
    def __init__(self, op: str) -> None:
        self.op, self.form, self.kind = op, FORMS[op], problem_type(op)
        self.function, self.tensors = f"kp_{self.kind.function}", op_named(op).tensors
        self.fields = dataclasses.fields(self.kind)
        fixed, stepped = {"sliced", "transposed", *self.form.fixed}, dict(self.form.steps)
        self.constants = {f.name: f.default for f in self.fields if f.name in fixed - stepped.keys()}
        self.constants |= {f"{tensor}.align": WIDEST_ALIGNMENT for tensor in self._always_present}
        # By name, the default of each input. A size that has none is 0, which is refused.
        own = {f.name: f.type() if f.default is dataclasses.MISSING else f.default for f in self.fields}  # type: ignore[operator]
        self.inputs: dict[str, Any] = {n: v for n, v in own.items() if n not in fixed} | {**self.form.extras}
        self.steps = [
            *self.form.steps,
            *(step for item in self.form.tensors.items() for step in _steps(*item)),
        ]
        self.layouts = [name for name in self.inputs if name.endswith(LAYOUT_SUFFIX)]

    def scope(self, **constants: str) -> Scope:
        variables: dict[str, type] = dict.fromkeys(("cus", *self.inputs, *dict(self.steps)), int)
        variables |= {name: float for name, value in self.inputs.items() if isinstance(value, float)}
        return Scope(self.constants | constants, variables, self.kind.choices)

    def declarations(self) -> str:
        members = [
            f"    {_C_TYPES[type(default)]} {_public(name)};{self._remark(name, default)}"
            for name, default in self.inputs.items()
        ]
        tensors = [f" *   {name}: {_described(self.form.tensors[name])}" for name in self.tensors]
        return "\n".join(
            [
                *("typedef struct {", *members, f"}} {self.function}_problem;", ""),
                f"{self.function}_problem {self.function}_defaults(void);",
                f"{self._workspace_signature};",
                *("/* Tensors:", *tensors, " */", f"{self._signature};", ""),
            ]
        )

    def facts(self) -> str:
        """The struct of facts, and the function that checks a problem and fills it in."""
        scope = self.scope()
        members = (f"    {_C_TYPES[kind]} {member_of(name)};" for name, kind in scope.variables.items())
        return "\n".join(
            [
                *("typedef struct {", *members, f"}} {self.op}_facts;", ""),
                f"static bool {self.op}_describe(const {self.function}_problem *p,",
                f"    kp_call *call, {self.op}_facts *f) {{",
                "    int bad = 0;",
                "    f->cus_ = call->pack->cus;",
                *(f"    f->{member_of(name)} = p->{_public(name)};" for name in self.inputs),
                *(f"    if (!{scope.c(rule)}) return false;" for rule in self._ranges()),
                *(f"    f->{member_of(name)} = {scope.c(value)};" for name, value in self.form.steps),
                *(f"    if (!{scope.c(rule)}) return false;" for rule in self.form.rules),
                *(
                    f"    {_guarded(scope, name, value)}"
                    for name, value in self.steps[len(self.form.steps) :]
                ),
                *(f"    {line}" for line in self._keys(scope)),
                "    return !bad;",
                "}",
                "",
            ]
        )

    def definitions(self) -> str:
        defaults = ", ".join(map(_initialiser, self.inputs.values()))
        present = ", ".join(f"f->{member_of(f'{name}.present')} != 0" for name in self.tensors)
        start = f"""\
    if (!pack || !problem) return KP_INVALID_ARGUMENT;
    {self.op}_facts facts, *f = &facts;
    kp_call call = kp_call_on(pack, f);
    if (!{self.op}_describe(problem, &call, f)) return KP_INVALID_PROBLEM;"""
        return f"""\
{self.function}_problem {self.function}_defaults(void) {{
    {self.function}_problem problem = {{{defaults}}};
    return problem;
}}

{self._workspace_signature} {{
{start}
    return kp_measure(&call, &{self.op}_tables[pack->arch], bytes);
}}

{self._signature} {{
{start}
    const void *tensors[] = {{{", ".join(self.tensors)}}};
    const bool present[] = {{{present}}};
    return kp_run(&call, &{self.op}_tables[pack->arch], tensors, present, {len(self.tensors)},
                  workspace, stream);
}}
"""

    @functools.cached_property
    def _always_present(self) -> list[str]:
        return [name for name, dense in self.form.tensors.items() if dense.present == "True"]

    @property
    def _workspace_signature(self) -> str:
        head = f"kp_status {self.function}_workspace(kp_pack *pack,"
        return f"{head} const {self.function}_problem *problem, size_t *bytes)"

    @property
    def _signature(self) -> str:
        inputs = op_named(self.op).inputs
        tensors = ", ".join(f"{'const ' * (name in inputs)}void *{name}" for name in self.tensors)
        head = f"kp_status {self.function}(kp_pack *pack, const {self.function}_problem *problem,"
        return f"{head}\n    {tensors},\n    kp_workspace *workspace, void *stream)"

    def _remark(self, name: str, default: Any) -> str:
        words = [", ".join(map(word_constant, self.kind.choices[name]))] if name in self.kind.choices else []
        notes = [*words, f"by default {_initialiser(default)}"] if default else words
        return f" /* {'; '.join(notes)} */" if notes else ""

    def _ranges(self) -> Iterator[str]:
        defaults = {field.name: field.default for field in self.fields} | {**self.form.extras}
        for name, value in self.inputs.items():
            if name in self.kind.choices:
                yield f"{name} in {self.kind.choices[name]!r}"
            elif type(value) is int:
                yield f"{name} >= {1 if defaults[name] is dataclasses.MISSING else min(value, 1)}"

    def _keys(self, scope: Scope) -> Iterator[str]:
        """As `archive.key_of`."""
        for field in self.fields:
            if field.name not in self.constants:
                value = scope.c(field.name)
                test = ""
                if field.default is not dataclasses.MISSING:
                    test = f"if ({value} != {literal_of(field.default)}) "
                is_elastic = str(field.name == self.kind.elastic).lower()
                yield f"{test}kp_note_field(call, {code_of(field.name)}u, {value}, {is_elastic});"
        yield f"call->size = {scope.c(self.kind.elastic)};"


def _steps(tensor: str, dense: Dense) -> Iterator[tuple[str, str]]:
    yield f"{tensor}.present", dense.present
    yield f"{tensor}.dtype", dense.dtype
    yield f"{tensor}.align", str(WIDEST_ALIGNMENT)
    if not dense.shape:
        return
    elements, sizes, stored = "1", _axes(dense.shape), _axes(dense.stored or dense.shape)
    for axis in reversed(range(len(sizes))):
        size, kept = sizes[axis], stored[axis]
        yield f"{tensor}.size{axis}", size
        yield (
            f"{tensor}.stride{axis}",
            elements if size == kept else f"{elements} if ({size}) == ({kept}) else 0",
        )
        elements = f"{elements} * ({kept})".removeprefix("1 * ")
    widths = (f"{width} if {tensor}.dtype in {_dtypes(width)!r} else " for width in (2, 4, 8))
    yield f"{tensor}.span", f"{elements} * ({''.join(widths)}1)"


def _guarded(scope: Scope, name: str, value: str) -> str:
    presence = f"{name.partition('.')[0]}.present"
    value = scope.c(value) if name == presence else f"f->{member_of(presence)} ? {scope.c(value)} : 0"
    return f"f->{member_of(name)} = {value};"


def _axes(shape: str) -> list[str]:
    return [size.strip() for size in shape.split(";")]


def _dtypes(width: int) -> tuple[str, ...]:
    return tuple(name for name, size in DTYPE_BYTES.items() if size == width)


def _described(dense: Dense) -> str:
    shape = f"[{', '.join(_axes(dense.stored or dense.shape))}]" if dense.shape else "as in Python"
    return f"{shape} of {dense.dtype}" + ("" if dense.present == "True" else f"; NULL unless {dense.present}")


def _public(name: str) -> str:
    return f"{name}_" if name in _KEYWORDS else name


def _initialiser(value: Any) -> str:
    return word_constant(value) if isinstance(value, str) else str(value).lower()
