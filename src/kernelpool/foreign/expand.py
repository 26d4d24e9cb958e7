"""From a manifest as written to the kernels that compete: one for each combination of its parameters."""

import contextlib
import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from kernelpool.build.native import UNREACHED_ATOMICS
from kernelpool.errors import KernelpoolError, ManifestError
from kernelpool.foreign import conditions, sources
from kernelpool.foreign.document import Document, Faults, LaunchDocument, spelled
from kernelpool.foreign.yamltext import Key, Text
from kernelpool.manifest import Arg, CallableKernel, Kernel, Launch, Manifest, Source, TensorMap
from kernelpool.manifest.arguments import lay_out, size_of
from kernelpool.manifest.expression import check_syntax, evaluate
from kernelpool.manifest.matcher import LAYOUT_SUFFIX
from kernelpool.problem import DTYPE_BYTES, dtype_name, problem_type, problem_types
from kernelpool.runtime.op import op_named

MOST_COMBINATIONS = 1024
UNKNOWN_ORIGIN = "unknown"
_WORD = re.compile(r"[\w.+-]+", re.ASCII)
_TARGET = re.compile(r"amd|nvidia|cpu|sm_\d+|gfx\w+")
_Values = dict[str, str | int]


def expand(
    document: Document, text: Text, path: Path, function: Callable[..., Any] | None = None
) -> list[Kernel]:
    """`path` is the file that holds the manifest; `function` is a callable that was given as an object."""
    by_function = {kind.function: op for op, kind in problem_types().items()}
    try:
        op = problem_type(by_function.get(document.op, document.op)).op
    except KernelpoolError as error:
        raise ManifestError(f"{text.place('op')}: {error}") from None
    return _Expansion(dataclasses.replace(document, op=op), text, path, function).kernels()


class _Expansion:
    def __init__(
        self, document: Document, text: Text, path: Path, function: Callable[..., Any] | None
    ) -> None:
        self.document, self.text, self.path, self.function = document, text, path, function
        self.op, self.facts = op_named(document.op), conditions.sample_facts(document.op)
        self.faults: list[str] = []
        self.values: _Values = {}
        self.mentioned: set[str] = set()

    def kernels(self) -> list[Kernel]:
        self._check_head()
        parameters, found = self.document.parameters, []
        if math.prod(map(len, parameters.values())) > MOST_COMBINATIONS:
            self._fault(("parameters",), f"more than {MOST_COMBINATIONS} combinations")
            raise Faults(self.faults)
        for values in itertools.product(*parameters.values()):
            self.values = dict(zip(parameters, values, strict=True))
            if kernel := self._kernel():
                found.append(kernel)
            if self.faults:
                raise Faults(self.faults)
        if not found:
            self._fault(("parameters",), "no combination meets `requires`")
            raise Faults(self.faults)
        return found

    def _fault(self, key: Key, message: object) -> None:
        self.faults.append(f"{self.text.place(*key)}: {spelled(key)}: {message}")

    def _among(self, key: Key, value: str, allowed: list[str]) -> bool:
        if value not in allowed:
            self._fault(key, f"there is no {value!r}; there are {', '.join(filter(None, allowed))}")
        return value in allowed

    def _check_head(self) -> None:
        document = self.document
        if document.name and not _WORD.fullmatch(document.name):
            self._fault(("name",), "use letters, digits and _ . + -")
        for index, target in enumerate(document.targets):
            if not _TARGET.fullmatch(target):
                self._fault(("targets", index), f"{target!r} is not amd, nvidia, or like gfx942 or sm_90")
        for index, feature in enumerate(document.features):
            self._among(("features", index), feature, conditions.known_features(document.op))
        for tensor, layout in document.layouts.items():
            choices = self.op.problem.choices.get(tensor + LAYOUT_SUFFIX, ("",))
            if self._among(("layouts", tensor), tensor, list(self.op.inputs)):
                self._among(("layouts", tensor), layout, ["plain", *choices])
        for name, values in document.parameters.items():
            if not name.isidentifier() or name in self.facts or name in self.op.tensors:
                self._fault(("parameters", name), "a parameter needs a name that the op does not use")
            if not all(_WORD.fullmatch(str(value)) for value in values) or len(set(values)) < len(values):
                self._fault(("parameters", name), "its values must be distinct numbers or words")
        taken = [*self.op.tensors, "0"]
        for index, space in enumerate(document.workspace):
            if space.name in taken:
                self._fault(("workspace", index), f"the name {space.name} is taken")
            taken.append(space.name)
        if document.launches and (document.args or document.grid or document.source or document.entry):
            self._fault(
                ("launches",), "with `launches`, each launch has its own source, entry, args and grid"
            )

    def _kernel(self) -> Kernel | None:
        document, self.mentioned = self.document, set()
        requires = list(self._expressions(("requires",), document.requires))
        fixed = [text for text in requires if not self.faults and not conditions.names_in(text)]
        if not all(self._constant(("requires", requires.index(text)), text) for text in fixed):
            return None
        requires = [text for text in requires if text not in fixed]
        requires += [
            f"{name}{LAYOUT_SUFFIX} == {layout!r}"
            for name, layout in document.layouts.items()
            if layout != "plain"
        ]
        launches = [self._launch(key, launch) for key, launch in document.each_launch() if not self.function]
        args = [arg for launch in launches for arg in launch.args]
        requires += conditions.dtype_conditions(document.op, self._dtypes(args))
        workspace = tuple(
            dataclasses.replace(space, bytes=self._expression(("workspace", index, "bytes"), space.bytes))
            for index, space in enumerate(document.workspace)
        )
        if self.faults:
            return None
        is_callable = not launches or launches[0].source.language == "python"
        if not is_callable:
            tensors = [
                name for name in self.op.tensors if any(arg.is_address and arg.value == name for arg in args)
            ]
            mentioned = self.mentioned.union(*map(conditions.names_in, requires))
            requires += conditions.unsaid(document.op, tensors, mentioned, document.features)
        targets = document.targets or ([] if is_callable else sources.targets_of(launches[0].source))
        described: dict[str, Any] = {
            "name": self._name(),
            "op": document.op,
            "requires": (*conditions.target_condition(targets), *requires),
            "atomics": document.atomics is True,
            "origin": document.origin or UNKNOWN_ORIGIN,
            "repository": document.repository,
            "version": document.version,
        }
        if is_callable:
            function = self.function or sources.FileFunction(launches[0].source)
            return CallableKernel(
                function=functools.partial(function, **self.values) if self.values else function, **described
            )
        return Manifest(launches=tuple(launches), workspace=workspace, **described)

    def _name(self) -> str:
        op, stem = self.document.op, self.path.name.partition(".")[0]
        family = self.document.name.removeprefix(f"{op}.") or re.sub(r"\W", "_", stem, flags=re.ASCII)
        return "".join([f"{op}.{family}", *(f":{name}={value}" for name, value in self.values.items())])

    def _dtypes(self, args: list[Arg]) -> dict[str, list[str]]:
        """As `dtypes` gives them, and otherwise as the pointers' types do."""
        typed = (arg for arg in args if arg.value in self.op.tensors and arg.type[1:] in DTYPE_BYTES)
        found = {arg.value: [arg.type[1:]] for arg in typed if arg.type.startswith("*")}
        for tensor, given in self.document.dtypes.items():
            names = [
                dtype_name(self.values.get(name, name))
                for name in ([given] if isinstance(given, str) else given)
            ]
            key = ("dtypes", tensor)
            if self._among(key, tensor, list(self.op.tensors)) and all(
                self._among(key, name, list(DTYPE_BYTES)) for name in names
            ):
                found[tensor] = names
        return found

    def _launch(self, key: Key, launch: LaunchDocument) -> Launch:
        source = self._source(key, launch)
        if source.language == "python":
            return Launch(source, (), ())
        args = tuple(self._argument((*key, "args", index), arg) for index, arg in enumerate(launch.args))
        for name in ("args", "grid", "block"):
            count = len(getattr(launch, name))
            if not count and (name, source.language) != ("block", "triton"):
                self._fault((*key, name), "is missing")
            elif count > 3 and name != "args":
                self._fault((*key, name), "has more than three sizes")
        try:
            if not self.faults and source.language != "triton":
                lay_out(args)
        except ManifestError as error:
            self._fault((*key, "args"), error)
        return Launch(
            source,
            args,
            self._expressions((*key, "grid"), launch.grid),
            tuple(self._constant((*key, "block", axis), text) for axis, text in enumerate(launch.block)),
            self._constant((*key, "shared"), launch.shared),
            launch.cluster,
            launch.dependent,
        )

    def _source(self, key: Key, launch: LaunchDocument) -> Source:
        path, entry = (self._filled(text) for text in (launch.source, launch.entry))
        options = launch.options | ({UNREACHED_ATOMICS: True} if self.document.atomics == "unreached" else {})
        given = Source(launch.language, path, entry, launch.constants, options)
        try:
            return sources.resolve(given, self.path, self.values, has_grid=bool(launch.grid or launch.args))
        except KernelpoolError as error:
            self._fault((*key, "source"), error)
            return given

    def _argument(self, key: Key, arg: Arg) -> Arg:
        arg = dataclasses.replace(arg, type=self._filled(arg.type))
        try:
            size_of(arg)
        except ManifestError as error:
            self._fault((*key, "type"), error)
        if not arg.is_address:
            return dataclasses.replace(arg, value=self._expression((*key, "value"), arg.value))
        spaces = (space.name for space in self.document.workspace)
        self._among((*key, "value"), arg.value, [*self.op.tensors, *spaces, "0"])
        self.mentioned.add(arg.value)
        if (arg.type == "tensormap") != bool(arg.tensor_map):
            self._fault(key, "the type tensormap and the field tensor_map go together")
        if not arg.tensor_map:
            return arg
        return dataclasses.replace(arg, tensor_map=self._tensor_map((*key, "tensor_map"), arg.tensor_map))

    def _tensor_map(self, key: Key, given: TensorMap) -> TensorMap:
        shape = self._expressions((*key, "shape"), given.shape)
        strides = self._expressions((*key, "strides"), given.strides)
        is_whole = len(shape) == len(given.box) == len(strides) + 1
        if not (is_whole and given.dtype in DTYPE_BYTES and given.swizzle in (0, 32, 64, 128)):
            self._fault(key, "its dtype, swizzle or number of dimensions is wrong")
        return dataclasses.replace(given, shape=shape, strides=strides)

    def _filled(self, text: str) -> str:
        return re.sub(r"\{(\w+)\}", lambda name: str(self.values.get(name[1], name[0])), text)

    def _expressions(self, key: Key, texts: Iterable[str]) -> tuple[str, ...]:
        return tuple(self._expression((*key, index), text) for index, text in enumerate(texts))

    def _expression(self, key: Key, text: str) -> str:
        """With the parameters' values in place of their names."""

        def value_of(word: re.Match[str]) -> str:
            return repr(self.values[word[0]]) if word[0] in self.values else word[0]

        text = re.sub(r"""'[^']*'|"[^"]*"|[\w.]+""", value_of, text)
        try:
            check_syntax(text)
        except ManifestError as error:
            self._fault(key, error)
            return "0"
        self.mentioned |= (names := conditions.names_in(text))
        for name in sorted(names - self.facts.keys()):
            # A tensor's facts are offered for one of them, and the plain facts for a plain name.
            owner = name.partition(".")[0]
            alike = [fact for fact in self.facts if fact.partition(".")[0] == owner or "." not in fact + name]
            self._among(key, name, alike)
        return text

    def _constant(self, key: Key, text: str) -> int:
        """1 stands in for one that is at fault."""
        faults_before = len(self.faults)
        text = self._expression(key, text)
        if len(self.faults) > faults_before:
            return 1
        with contextlib.suppress(ManifestError):
            if isinstance(value := evaluate(text, {}), int):
                return value
        self._fault(key, f"`{text}` must be a whole number that depends on the parameters alone")
        return 1
