"""An edited binary as a rival of the kernel that it came from."""

import dataclasses
import os
from collections.abc import Collection, Iterator
from pathlib import Path

import torch
import yaml

from kernelpool.build import Built, python_source
from kernelpool.build.languages import language
from kernelpool.build.native import UNREACHED_ATOMICS, file_hash
from kernelpool.errors import KernelpoolError, ManifestError
from kernelpool.foreign import conditions, files, sources
from kernelpool.foreign.discovery import Findings
from kernelpool.foreign.document import FORMAT, MARKER
from kernelpool.manifest import Kernel, Launch, Manifest, Source
from kernelpool.manifest.codec import encode
from kernelpool.manifest.guarantees import Guarantees
from kernelpool.problem import Problem, problem_types
from kernelpool.runtime import catalogue
from kernelpool.runtime.device import Device
from kernelpool.runtime.op import Data, op_named
from kernelpool.runtime.plan import plan_of, run_plan
from kernelpool.runtime.site import example_site
from kernelpool.tuner.guarded import bits
from kernelpool.tuner.race import MARGIN, decide

ORIGINAL, EDITED = "original", "edited"


def describers(path: Path) -> list[Kernel]:
    """The kernels that a file describes or, failing that, those in the pool or beside it that launch it."""
    found = Findings()
    found.search(path)
    if found.faults:
        raise KernelpoolError("\n".join(found.faults))
    if found.kernels or path.is_dir():
        return list(found.kernels.values())
    entered = (kernel for op in problem_types() for kernel in catalogue.foreign(op))
    kernels = {kernel.name: kernel for kernel in (*entered, *_beside(path).kernels.values())}
    return [kernel for kernel in kernels.values() if file_hash(path) in _file_hashes(kernel)]


def manifest_beside(path: Path) -> Path:
    """The file in the same folder that describes a kernel file, or else where its draft belongs."""
    found = _beside(path)
    places = (
        found.places[name] for name, each in found.kernels.items() if file_hash(path) in _file_hashes(each)
    )
    return Path(next(places, path.with_name(f"{path.stem}.kernel.yaml")))


def _beside(path: Path) -> Findings:
    found = Findings()
    for neighbour in filter(files.is_description, sorted(path.parent.glob("*"))):
        found.search(neighbour)
    return found


def with_edit(
    built: Built, original: Manifest, edited: Path, arch: str, name: str, among: Collection[int] | None = None
) -> Manifest:
    """The original, with the edited file in place of each launch whose kernel that file holds.

    `among` narrows that to the launches at these places, for when several binaries share an entry's name.
    """
    own = sources.resolve(Source("", edited.name, ""), edited, {}, has_grid=True)
    launches, faults, replaced = list(original.launches), [], {}
    for place, complete in enumerate(built.manifest.launches):
        if among is not None and place not in among:
            continue
        options = {
            key: value for key, value in launches[place].source.options.items() if key == UNREACHED_ATOMICS
        }
        source = dataclasses.replace(own, entry=complete.source.entry, options=options)
        try:
            language(own.language).compile_launch(Launch(source, (), ()), Guarantees(()), arch)
        except ManifestError as error:
            faults.append(str(error))
        else:
            launches[place], replaced[place] = dataclasses.replace(complete, source=source), source.entry
    if not replaced:
        raise KernelpoolError(faults[0])
    for entry in set(replaced.values()):
        places = [place for place in replaced if replaced[place] == entry]
        if len({built.images[place] for place in places}) > 1:
            numbers = " and ".join(str(place + 1) for place in places)
            raise KernelpoolError(
                f"the launches {numbers} of {original.name} are different binaries called {entry}; "
                f"say by --kernel which of them {edited} is an edit of"
            )
    # A build adds Triton's scratch to the workspace, and will again for the launches that are left alone.
    used = {arg.value for launch in launches for arg in launch.args}
    return dataclasses.replace(
        original,
        name=f"{original.op}.{name}",
        origin=f"an edit of {original.name}",
        requires=(*conditions.target_condition([arch]), *original.requires),
        launches=tuple(launches),
        workspace=tuple(space for space in built.manifest.workspace if space.name in used),
    )


def document_of(manifest: Manifest, folder: Path) -> str:
    """A manifest that is complete already, as the text of a file in `folder`."""
    launches = []
    for launch in manifest.launches:
        source = launch.source
        path = python_source.locate(source.path) if source.language == "triton" else source.path
        own = {name: value for name, value in encode(source).items() if value and name != "path"}
        launches.append(encode(launch) | {"source": os.path.relpath(path, folder), **own})
    fields = {MARKER: FORMAT, **encode(manifest), "features": [conditions.EVERYTHING], "launches": launches}
    return yaml.safe_dump(fields, sort_keys=False, default_flow_style=None, width=120)


def give_same_bits(problem: Problem, entrants: dict[str, tuple[Manifest, Built]], device: Device) -> bool:
    call = op_named(problem.op).example(problem, Data(device.place))
    site, results = example_site(problem, device.target), []
    for kernel, built in entrants.values():
        outputs = run_plan(plan_of(kernel, built, site, device), call)
        results.append([bits(output).clone() for output in outputs])
    return all(map(torch.equal, *results))


def verdict(finals: list[dict[str, float]]) -> str:
    """A difference counts only if it is as large as the tuner demands, in each of two runs."""
    if decide(finals, ORIGINAL) == EDITED:
        return "faster"
    return "slower" if decide(finals, EDITED) == ORIGINAL else f"within noise ({MARGIN:.0%})"


def _file_hashes(kernel: Kernel) -> Iterator[str]:
    for launch in kernel.launches if isinstance(kernel, Manifest) else ():
        if launch.source.language != "triton":
            yield file_hash(Path(launch.source.path))
