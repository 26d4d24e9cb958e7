"""A `custom.config` block for an assembly source, from the Tensile test that describes its kernel."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from kernelpool.errors import ManifestError
from kernelpool.foreign import yamltext
from kernelpool.foreign.hipblaslt import config as custom
from kernelpool.isa import containers

_FEATURES = {
    "SupportsUserArgs": "SupportUserArgs",
    "SupportsBias": "UseBias",
    "SupportsActivation": "Activation",
    "SupportsScaleAlpha": "UseScaleAlphaVec",
}
_CARRIED = ("Assert", "GlobalSplitU", "WavefrontSize")


def with_config(path: Path, test: Path, origin: str, repository: str, version: str) -> tuple[str, str]:
    """The block, and the source's text with the block in it."""
    content = containers.read_file(path).decode(errors="surrogateescape")
    if not (metadata := custom.metadata_block(content)):
        raise ManifestError(f"{path}: it has no .amdgpu_metadata block that starts with a line of ---")
    if custom.read(path, content):
        raise ManifestError(f"{path}: it already has a {custom.KEY} block")
    text = yamltext.parse(containers.read_text(test), str(test))
    try:
        described = list(_kernels(text.data))
    except (LookupError, TypeError, AttributeError, ValueError):
        raise ManifestError(f"{test}: not a Tensile test: its BenchmarkProblems cannot be read") from None
    fitting = [each for each in described if each[1].get("name") == path.stem] or described
    if len(fitting) != 1:
        raise ManifestError(
            f"{test}: it describes {len(described)} custom kernels, and no single one is {path.stem}"
        )
    problem, kernel, parameters = fitting[0]
    splits = parameters.get("GlobalSplitU", 1) != 1
    config = {
        "Source": {"Origin": origin, **({"Repository": repository} if repository else {})},
        "Version": version or "1.0.0",
        "Features": {name: bool(problem.get(field)) for name, field in _FEATURES.items()}
        | {"SupportsGSU": splits},
        "InternalSupportParams": parameters.get(
            "InternalSupportParams", {"KernArgsVersion": _version(kernel)}
        ),
        "ProblemType": problem,
        "CustomKernel": {name: value for name, value in kernel.items() if name != "name"},
        "MatrixInstruction": parameters.get("MatrixInstruction", []),
        **{name: value for name, value in parameters.items() if str(name).startswith(_CARRIED)},
    }
    block = yaml.safe_dump({custom.KEY: config}, sort_keys=False, default_flow_style=None, width=120)
    start, line_end = metadata.start(1) + 1, "\r\n" if "\r\n" in metadata[0] else "\n"
    return block, content[:start] + block.replace("\n", line_end) + content[start:]


def _version(kernel: dict[str, Any]) -> int:
    """Tensile's own kernels have a second internal word, from version 1 on, and are at version 2 now."""
    return 2 if "InternalArg1" in str(kernel.get("args")) or "InternalArgs1" in str(kernel.get("args")) else 0


def _kernels(test: Any) -> Iterator[tuple[dict[str, Any], dict[str, Any], dict[str, Any]]]:
    """Each custom kernel, with its problem type and the first value of each parameter beside it."""
    for problem, *groups in test["BenchmarkProblems"]:
        for group in groups:
            forks = {
                name: values for fork in group.get("ForkParameters") or () for name, values in fork.items()
            }
            first = {name: values[0] for name, values in forks.items() if values}
            yield from ((dict(problem), dict(kernel), first) for kernel in forks.get("CustomKernel", ()))
