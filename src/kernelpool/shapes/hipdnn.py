"""hipDNN graphs in JSON."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kernelpool.problem import Problem, ProblemError, dtype_name
from kernelpool.shapes.blas import is_misaligned
from kernelpool.shapes.found import ShapeList, Unsupported, make, make_conv
from kernelpool.shapes.members import Members

_LAYOUTS = {"nchw": (0, 1, 2, 3), "nhwc": (0, 2, 3, 1)}  # the dimensions, outermost first


@dataclass(frozen=True)
class _Tensor:
    dims: list[int]
    strides: list[int]
    dtype: str

    def is_packed(self, order: tuple[int, ...]) -> bool:
        return all(
            self.dims[dim] == 1
            or self.strides[dim] == math.prod(self.dims[inner] for inner in order[at + 1 :])
            for at, dim in enumerate(order)
        )

    @property
    def is_column_major(self) -> bool:
        return self.strides[-1] != 1 and self.strides[-2] == 1 and min(self.dims[-2:]) > 1

    @property
    def is_sliced_matrix(self) -> bool:
        inner, outer = (-2, -1) if self.is_column_major else (-1, -2)
        return min(self.dims[-2:]) > 1 and (
            self.strides[inner] != 1 or is_misaligned(self.strides[outer], self.dims[inner], self.dtype)
        )


def is_graph(document: Mapping[str, Any]) -> bool:
    return "nodes" in document and "tensors" in document


def read_graph(place: str, graph: Members, found: ShapeList) -> None:
    tensors = {tensor.whole("uid"): tensor for tensor in graph.objects("tensors")}
    for number, node in enumerate(graph.objects("nodes")):
        found.read(f"{place}: nodes[{number}]", _node_problem, node, tensors, graph.text("io_data_type", ""))


def _node_problem(node: Members, tensors: Mapping[int, Members], usual_dtype: str) -> Problem:
    def tensor(side: str, name: str) -> _Tensor:
        uid = node.object(side).whole(f"{name}_tensor_uid")
        if uid not in tensors:
            raise ProblemError(f"no tensor has the uid {uid}")
        dims, strides = tensors[uid].wholes("dims"), tensors[uid].wholes("strides")
        if len(dims) != len(strides) or len(dims) < 2 or 0 in dims:
            raise ProblemError(f"tensor {uid} needs two or more dims above 0, and a stride for each")
        return _Tensor(dims, strides, dtype_name(tensors[uid].text("data_type", usual_dtype)))

    kind = node.text("type")
    if kind == "convolutionfwdattributes":
        return _convolution(tensor("inputs", "x"), tensor("inputs", "w"), node.object("parameters"))
    if kind == "matmulattributes":
        return _matmul(tensor("inputs", "a"), tensor("inputs", "b"), tensor("outputs", "c"))
    raise Unsupported(f"hipDNN's {kind.removesuffix('attributes')} node")


def _convolution(x: _Tensor, w: _Tensor, parameters: Members) -> Problem:
    if len(x.dims) != 4 or len(w.dims) != 4:
        raise Unsupported("a convolution that is not 2-D")
    pairs = [parameters.wholes(name) for name in ("pre_padding", "post_padding", "stride", "dilation")]
    if any(len(pair) != 2 for pair in pairs) or x.dims[1] % w.dims[1]:
        raise ProblemError("the channels or the parameters do not fit a 2-D convolution")
    before, after, stride, dilation = pairs
    reaches = [step * (taps - 1) for step, taps in zip(dilation, w.dims[2:], strict=True)]
    is_same = before == [reach // 2 for reach in reaches] and after == [(reach + 1) // 2 for reach in reaches]
    if before != after and not is_same:
        raise Unsupported("a convolution with uneven padding")
    if x.dtype != w.dtype:
        raise Unsupported(f"a convolution of {x.dtype} by {w.dtype}")
    packed = [name for name, order in _LAYOUTS.items() if x.is_packed(order)]
    layout = packed[0] if packed else "nhwc" if x.strides[1] == 1 else "nchw"
    return make_conv(
        n=x.dims[0],
        c=x.dims[1],
        k=w.dims[0],
        g=x.dims[1] // w.dims[1],
        image=x.dims[2:],
        taps=w.dims[2:],
        stride=stride,
        padding=before,
        dilation=dilation,
        same=before != after,
        dtype=x.dtype,
        layout=layout,
        mixed=not w.is_packed(_LAYOUTS[layout]),
        sliced=not packed,
    )


def _matmul(a: _Tensor, b: _Tensor, c: _Tensor) -> Problem:
    (m, k), (depth, n) = a.dims[-2:], b.dims[-2:]
    left, right = math.prod(a.dims[:-2]), math.prod(b.dims[:-2])
    if k != depth:
        raise ProblemError(f"a has {k} columns and b has {depth} rows")
    if a.dtype != b.dtype or right not in (1, left):
        raise Unsupported("a matmul of two dtypes, or one that broadcasts its left operand")
    return make(
        "gemm",
        m=m * left // right,
        n=n,
        k=k,
        b=right,
        dtype=a.dtype,
        out=c.dtype,
        transposed="x" * a.is_column_major + "w" * (not b.is_column_major and min(n, k) > 1),
        sliced=any(matrix.is_sliced_matrix for matrix in (a, b, c)) or c.is_column_major,
    )
