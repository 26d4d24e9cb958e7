"""Teaches an op that is written for plain weights to take those of `formats/layouts.py` too."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from kernelpool.formats import layouts
from kernelpool.formats.layouts import as_marked
from kernelpool.manifest.matcher import LAYOUT_SUFFIX
from kernelpool.problem import Problem, ProblemError
from kernelpool.runtime.op import Binding, Call, Data, Op, Rewrite
from kernelpool.runtime.site import WIDEST_ALIGNMENT, alignment
from kernelpool.runtime.unpacked import call_unpacked, layout_fields

__all__ = ["as_marked", "with_layouts"]


def with_layouts(op: Op, *weights: str) -> Op:
    """The op, also taking these inputs, and any e8m0 input called `NAME_scale`, in packed layouts.

    A layout goes into the Problem's field `NAME_layout`, and kernels then see the facts of a plain,
    contiguous tensor of the same bytes. Without such a field, the tensor is unpacked on every call.
    """
    op = dataclasses.replace(op, weights=weights)
    return dataclasses.replace(
        op,
        check=_on_plain(op, op.check, values=False),
        bind=functools.partial(_bind, op),
        example=functools.partial(_example, op),
        reference=_on_plain(op, op.reference),
        exact_reference=op.exact_reference and _on_plain(op, op.exact_reference),
        peers=lambda problem: {name: _on_plain(op, peer) for name, peer in op.peers(problem).items()},
        backward=op.backward and functools.partial(_backward, op, op.backward),
    )


def _on_plain(op: Op, function: Callable[..., Any], *, values: bool = True) -> Callable[..., Any]:
    def run(*flat: Any) -> Any:
        inputs = layouts.unpacked(dict(zip(op.inputs, flat, strict=False)), op.weights, values=values)
        return function(*inputs, *flat[len(inputs) :])

    return run


def _bind(op: Op, *flat: Any) -> Binding | Rewrite:
    given = dict(zip(op.inputs, flat, strict=False))
    if not (packed := layouts.layouts_of(given, op.weights)):
        return op.bind(*flat)
    plain: dict[str, Any] = dict(
        zip(op.inputs, layouts.unpacked(given, op.weights, values=False), strict=True)
    )
    plain |= {name: plain[name].contiguous() for name in packed}
    binding = op.bind(*plain.values(), *flat[len(plain) :])
    fields: dict[str, Any] = {name + LAYOUT_SUFFIX: layout for name, layout in packed.items()}
    rewrite = functools.partial(call_unpacked, op.name)
    is_readable = all(_is_intact(given[name], name in op.weights) for name in packed)
    if not (isinstance(binding, Binding) and is_readable and fields.keys() <= set(layout_fields(op.name))):
        return rewrite
    try:
        problem = dataclasses.replace(binding.problem, **fields)
    except ProblemError:  # a layout that the op does not list, or sizes at which no kernel could read it
        return rewrite
    return Binding(problem, {**{name: plain[name] for name in packed}, **binding.views}, binding.scalars)


def _is_intact(tensor: Tensor, is_weight: bool) -> bool:
    """Whether the bytes lie as the layout says. A slice, or a change of dtype, keeps only its meaning."""
    is_resized = is_weight and tensor.shape[-1] * tensor.itemsize != 16
    return tensor.is_contiguous() and alignment(tensor) == WIDEST_ALIGNMENT and not is_resized


def _example(op: Op, problem: Problem, data: Data) -> Call:
    plain: dict[str, Any] = dict.fromkeys(layout_fields(op.name), "")
    call = op.example(dataclasses.replace(problem, **plain), data)
    tensors = list(call.tensors)
    for slot, name in enumerate(op.inputs):
        if (layout := getattr(problem, name + LAYOUT_SUFFIX, "")) and tensors[slot] is not None:
            pack = layouts.pack_weight if name in op.weights else layouts.pack_scale
            tensors[slot] = pack(tensors[slot], layout)
    return Call(tuple(tensors), call.options)


def _backward(op: Op, backward: Callable[..., Any], *arguments: Any) -> Sequence[Tensor | None]:
    gradients, flat = arguments[: len(op.outputs)], arguments[len(op.outputs) :]
    results = list(_on_plain(op, functools.partial(backward, *gradients))(*flat))
    for slot, name in enumerate(op.inputs):
        if name in op.weights and results[slot] is not None and layouts.weight_layout(flat[slot]):
            results[slot] = layouts.tiled(results[slot], flat[slot].shape[-1])
    return results
