"""2-D convolution."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kernelpool.dispatch import dispatcher
from kernelpool.kernels.conv2d import vendor
from kernelpool.ops.checks import HALVES, require_dtype, require_shape, sum_of_products
from kernelpool.ops.matrices import as_slice, is_sliced
from kernelpool.ops.peers import Peer, unprepared
from kernelpool.ops.schemas.conv2d import Axis, Conv
from kernelpool.problem import dtype_name
from kernelpool.runtime.op import Binding, Call, Data, Expected, Op, Rewrite, Spec
from kernelpool.runtime.site import WIDEST_ALIGNMENT, alignment

Sizes = int | Sequence[int]
_TF32_EPS = 2.0**-10


def conv2d(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """As `F.conv2d`: x [N, C, H, W] or [C, H, W], w [K, C / groups, R, S], bias [K].

    Channels-last fp16 and bf16 are the fast path. The output has the memory format that torch would give.
    """
    if isinstance(x, Tensor) and x.ndim == 3:
        return conv2d(x[None], w, bias, stride, padding, dilation, groups)[0]
    same = False
    if isinstance(padding, str):
        if padding not in ("same", "valid"):
            raise ValueError(f'padding must be numbers, "same" or "valid", not {padding!r}')
        same, padding = padding == "same", 0
    pairs = _pair("stride", stride), _pair("padding", padding), _pair("dilation", dilation)
    return _dispatch((x, w, bias, None), (*pairs, same, _whole("groups", groups)))


def _pair(name: str, sizes: Sizes) -> tuple[int, int]:
    if not isinstance(sizes, (tuple, list)):
        size = _whole(name, sizes)
        return size, size
    if len(sizes) not in (1, 2):
        raise ValueError(f"{name} must be one number or two, not {len(sizes)}")
    return _whole(name, sizes[0]), _whole(name, sizes[-1])


def _whole(name: str, value: Any) -> int:
    if type(value) is int:
        return value
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} takes whole numbers, not {type(value).__name__}")
    return operator.index(value)


def _axes(x: Tensor, w: Tensor, stride: Any, padding: Any, dilation: Any, same: bool) -> list[Axis]:
    return [
        Axis.padded(x.shape[2 + i], w.shape[2 + i], stride[i], dilation[i], padding[i], same) for i in (0, 1)
    ]


def _is_channels_last(tensor: Tensor) -> bool:
    """As torch's `suggest_memory_format` decides, whose first call would spend seconds importing sympy."""
    (n, c, h, w), least = tensor.stride(), 0
    for size, step in zip((tensor.shape[1], tensor.shape[3], tensor.shape[2]), (c, w, h), strict=True):
        if size == 0 or step < least:
            return False
        least = step * size
    return bool(c != 0 and tensor.shape[0] != 0 and c != least <= n)


def _check(x: Tensor, w: Tensor, bias: Tensor | None, out: Tensor | None, *options: Any) -> list[Spec]:
    stride, padding, dilation, same, groups = options
    require_dtype("x", x, (*HALVES, torch.float32, torch.float64))
    require_dtype("w", w, [x.dtype])
    if x.ndim != 4 or any(size == 0 for size in x.shape[1:]):
        raise ValueError(f"x must be [N, C, H, W] or [C, H, W], where only N may be 0, not {tuple(x.shape)}")
    if w.ndim != 4 or w.numel() == 0:
        raise ValueError(f"w must be [K, C / groups, R, S] and not empty, not {tuple(w.shape)}")
    for name, sizes, least in (("stride", stride, 1), ("padding", padding, 0), ("dilation", dilation, 1)):
        if min(sizes) < least:
            raise ValueError(f"{name} must be at least {least}, not {tuple(sizes)}")
    if same and max(stride) > 1:
        raise ValueError(f'stride must be 1 with padding="same", not {tuple(stride)}')
    if groups < 1 or w.shape[0] % groups:
        raise ValueError(f"groups must divide the {w.shape[0]} filters of w, and {groups} does not")
    if x.shape[1] != w.shape[1] * groups:
        raise ValueError(f"x has {x.shape[1]} channels, and w takes {w.shape[1]} in each of {groups} groups")
    if bias is not None:
        require_dtype("bias", bias, [x.dtype])
        require_shape("bias", bias, w.shape[:1])
    rows, columns = _axes(x, w, stride, padding, dilation, same)
    if rows.outputs < 1 or columns.outputs < 1:
        raise ValueError(
            f"w reaches over {rows.reach} x {columns.reach} pixels, more than x has with its padding"
        )
    form = torch.channels_last if _is_channels_last(x) or _is_channels_last(w) else torch.contiguous_format
    return [Spec((x.shape[0], w.shape[0], rows.outputs, columns.outputs), x.dtype, form)]


def _bind(x: Tensor, w: Tensor, bias: Tensor | None, out: Tensor, *options: Any) -> Binding | Rewrite:
    stride, padding, dilation, same, groups = options
    is_last = _is_channels_last(x)
    views = {name: tensor.permute(0, 2, 3, 1) for name, tensor in (("x", x), ("w", w), ("out", out))}
    is_packed = w.is_contiguous() or views["w"].is_contiguous()
    if not is_packed or alignment(w) < WIDEST_ALIGNMENT or (bias is not None and not bias.is_contiguous()):
        return _with_packed_weights
    problem = Conv.of(
        image=(x.shape[2], x.shape[3]),
        taps=(w.shape[2], w.shape[3]),
        stride=stride,
        padding=padding,
        dilation=dilation,
        n=x.shape[0],
        c=x.shape[1],
        k=w.shape[0],
        g=groups,
        same=same,
        dtype=dtype_name(x.dtype),
        layout="nhwc" if is_last else "nchw",
        mixed=is_last != _is_channels_last(w),
        bias=bias is not None,
        sliced=is_sliced(views["x"] if is_last else x),
    )
    return Binding(problem, views, problem.derived)


def _with_packed_weights(x: Tensor, w: Tensor, bias: Tensor | None, out: Any, *options: Any) -> Tensor:
    packed = w.clone(memory_format=torch.channels_last if _is_channels_last(w) else torch.contiguous_format)
    return _dispatch((x, packed, None if bias is None else bias.contiguous(), None), options)


def _example(problem: Conv, data: Data) -> Call:
    def operand(
        count: int, channels: int, size: Sequence[int], is_last: bool, terms: int, sliced: bool
    ) -> Tensor:
        shape = (count, *size, channels) if is_last else (count, channels, *size)
        values = data.values(shape, problem.dtype, terms=terms)
        values = as_slice(values) if sliced else values
        return values.permute(0, 3, 1, 2) if is_last else values

    size, taps, stride, dilation, before, _ = zip(problem.rows, problem.columns, strict=True)
    is_last = problem.layout == "nhwc"
    x = operand(problem.n, problem.c, size, is_last, 1, problem.sliced)
    w = operand(problem.k, problem.cg, taps, is_last != problem.mixed, problem.terms, False)
    bias = data.values((problem.k,), problem.dtype) if problem.bias else None
    return Call(
        (x, w, bias, None), (stride, (0, 0) if problem.same else before, dilation, problem.same, problem.g)
    )


def _reference(x: Tensor, w: Tensor, bias: Tensor | None, out: Any, *options: Any) -> list[Expected]:
    left, right = x.double().contiguous(), w.double().contiguous()
    products = vendor.convolve(left, right, None, None, *options)
    magnitude = vendor.convolve(left.abs(), right.abs(), None, None, *options)
    value = products if bias is None else products + bias[:, None, None]
    bound = sum_of_products(value, magnitude, w.shape[1:].numel(), x.dtype).bound
    if bias is not None:  # torch rounds the sum before it adds the bias
        bound = bound + torch.finfo(x.dtype).eps / 2 * products.abs()
    if x.dtype == torch.float32 and x.is_cuda:  # and by default rounds both operands to TF32
        bound = bound + 2 * _TF32_EPS * magnitude
    return [Expected(value, bound)]


def _backward(
    gradient: Tensor, x: Tensor, w: Tensor, bias: Tensor | None, *options: Any
) -> Sequence[Tensor | None]:
    stride, padding, dilation, same, groups = options
    rows, columns = _axes(x, w, stride, padding, dilation, same)
    uneven = (0, columns.after - columns.before, 0, rows.after - rows.before)
    padded = torch.nn.functional.pad(x, uneven) if any(uneven) else x
    geometry = (stride, (rows.before, columns.before), dilation, False, (0, 0), groups)
    of_x, of_w, of_bias = torch.ops.aten.convolution_backward(
        gradient, padded, w, w.shape[:1], *geometry, (True, True, bias is not None)
    )
    return of_x[..., : rows.size, : columns.size], of_w, None if bias is None else of_bias


def _peers(problem: Conv) -> dict[str, Peer]:
    as_given = unprepared(vendor.convolve_searched)

    def in_nchw(x: Tensor, w: Tensor, *rest: Any) -> Callable[[], Tensor]:
        return as_given(*(tensor.clone(memory_format=torch.contiguous_format) for tensor in (x, w)), *rest)

    if problem.layout == "nchw":
        return {"torch-nchw": as_given}
    # Torch is faster on some layers in NCHW, and a user may keep a whole model so. A slice stays a slice.
    return {"cudnn-nhwc": as_given} | ({} if problem.sliced else {"torch-nchw": in_nchw})


OP = Op(
    problem=Conv,
    inputs=("x", "w", "bias"),
    outputs=("out",),
    options={"stride": "int[]", "padding": "int[]", "dilation": "int[]", "same": "bool", "groups": "int"},
    check=_check,
    bind=_bind,
    example=_example,
    reference=_reference,
    peers=_peers,
    samples=(
        Conv(n=2, c=72, h=7, w=9, k=40, r=3, bias=True),
        Conv(n=2, c=3, h=13, w=18, k=24, r=5, s=2, dtype="fp16"),
        Conv(n=2, c=24, h=9, k=24, r=3, g=6, bias=True),
        Conv(n=2, c=24, h=5, k=40, r=1, bias=True),
        Conv(n=1, c=40, h=10, w=17, k=40, r=3, s=2, g=40),
        Conv(n=2, c=6, h=7, k=9, r=2, rw=3, d=2, g=3, layout="nchw", sliced=True),
    ),
    is_exact=lambda problem: problem.dtype in ("bf16", "fp16"),
    autocast=("x", "w", "bias"),
    backward=_backward,
)
_dispatch = dispatcher(OP)
