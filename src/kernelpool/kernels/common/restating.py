"""Reusing a manifest on other tensors, such as the copies that an earlier launch leaves in a workspace."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence

from kernelpool.manifest import Arg, Manifest, Workspace


def restated(manifest: Manifest, meanings: Mapping[str, str]) -> Manifest:
    """Put an expression for each fact in `meanings`, and a name for each tensor in it."""

    def one(text: str) -> str:
        return re.sub(r"[\w.]+", lambda word: meanings.get(word[0], word[0]), text)

    def each(texts: Iterable[str]) -> tuple[str, ...]:
        return tuple(map(one, texts))

    def argument(arg: Arg) -> Arg:
        old = arg.tensor_map
        new = old and dataclasses.replace(
            old, shape=each(old.shape), strides=each(old.strides), im2col=each(old.im2col)
        )
        return dataclasses.replace(arg, value=one(arg.value), tensor_map=new)

    launches = (
        dataclasses.replace(launch, args=tuple(map(argument, launch.args)), grid=each(launch.grid))
        for launch in manifest.launches
    )
    workspace = (dataclasses.replace(space, bytes=one(space.bytes)) for space in manifest.workspace)
    return dataclasses.replace(
        manifest, requires=each(manifest.requires), launches=tuple(launches), workspace=tuple(workspace)
    )


def tensor_facts(tensor: str, sizes: Sequence[str], strides: Sequence[str]) -> dict[str, str]:
    """The meanings that give a tensor another shape."""
    return {
        f"{tensor}.{kind}{axis}": f"({value})" if " " in value else value
        for kind, values in (("size", sizes), ("stride", strides))
        for axis, value in enumerate(values)
    }


def copy_facts(tensor: str, copy: Workspace, sizes: Sequence[str]) -> dict[str, str]:
    """The meanings that put a packed copy in a tensor's place."""
    strides = [" * ".join(sizes[axis + 1 :]) or "1" for axis in range(len(sizes))]
    place = {tensor: copy.name, f"{tensor}.align": "16", f"{tensor}.span": f"({copy.bytes})"}
    return place | tensor_facts(tensor, sizes, strides)
