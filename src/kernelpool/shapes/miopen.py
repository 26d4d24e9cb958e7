"""MIOpenDriver commands."""

from kernelpool.problem import Problem, ProblemError
from kernelpool.shapes.found import Hints, Unsupported, command_flags, make_conv, whole

_DTYPES = {"conv": "fp32", "convfp16": "fp16", "convbfp16": "bf16"}
_LONG_FLAGS = {
    "-n": "batchsize",
    "-c": "in_channels",
    "-k": "out_channels",
    "-H": "in_h",
    "-W": "in_w",
    "-y": "fil_h",
    "-x": "fil_w",
    "-p": "pad_h",
    "-q": "pad_w",
    "-u": "conv_stride_h",
    "-v": "conv_stride_w",
    "-l": "dilation_h",
    "-j": "dilation_w",
    "-g": "group_count",
    "-m": "mode",
    "-F": "forw",
    "-b": "bias",
    "-z": "pad_mode",
    "-I": "in_layout",
    "-f": "fil_layout",
}
_FORWARD = 1  # in the mask of directions, where 0 means all


def driver_command(line: str, hints: Hints) -> Problem:
    verb = [*line.split(maxsplit=2), ""][1].lower()
    if not verb.isalnum():
        raise ProblemError("no operation follows MIOpenDriver")
    if verb not in _DTYPES:
        raise Unsupported(f"MIOpen's {verb}")
    cells = {_LONG_FLAGS.get(flag, flag.lstrip("-")): value for flag, value in command_flags(line).items()}
    directions = whole(cells, "forw", 0)
    layout = cells.get("in_layout", "nchw").lower()
    if directions and not directions & _FORWARD:
        raise Unsupported("a backward convolution")
    if whole(cells, "spatial_dim", 2) != 2:
        raise Unsupported("a convolution that is not 2-D")
    if cells.get("mode", "conv").lower() != "conv":
        raise Unsupported("a transposed convolution")
    if cells.get("pad_mode", "default").lower() != "default":
        raise Unsupported(f"a convolution with MIOpen's pad mode {cells['pad_mode']}")

    def pair(stem: str, default: int | None = None) -> tuple[int, int]:
        return whole(cells, f"{stem}_h", default), whole(cells, f"{stem}_w", default)

    return make_conv(
        n=whole(cells, "batchsize"),
        c=whole(cells, "in_channels"),
        k=whole(cells, "out_channels"),
        g=whole(cells, "group_count", 1),
        image=pair("in"),
        taps=pair("fil"),
        stride=pair("conv_stride", 1),
        padding=pair("pad", 0),
        dilation=pair("dilation", 1),
        dtype=_DTYPES[verb],
        layout=layout,
        mixed=cells.get("fil_layout", "nchw").lower() != layout,
        bias=whole(cells, "bias", 0) != 0,
    )
