"""The problems whose default kernels every pack holds, so that a shape nobody listed still runs.

Sizes are in the text form of a Problem. Each kind is combined with each shape that it makes a problem with.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class General:
    usual: tuple[str, ...]  # shapes, by rising elastic size; each one's kernel serves up to that size
    awkward: tuple[str, ...]  # ragged, unaligned and past 2 GiB: only a kernel that takes anything takes them
    kinds: tuple[str, ...] = ("",)  # types and options; the first is the commonest
    flags: tuple[str, ...] = ()  # whole-number fields that belong to the kind, not to the shape


def _gemms(kinds: tuple[str, ...], awkward_k: int = 4099) -> General:
    usual = tuple(f"m={m} n=4096 k=4096" for m in (1, 16, 64, 256, 4096))
    return General(usual, (f"m=40009 n=40009 k={awkward_k} sliced=1",), kinds)


def _crossed(*choices: tuple[str, ...]) -> tuple[str, ...]:
    first, *rest = choices
    return tuple(f"{one} {other}".strip() for one in first for other in _crossed(*rest)) if rest else first


_DTYPES, _OUTS, _BIASES = ("", "dtype=fp16"), ("", "out=fp16"), ("", "bias=1")

GENERAL = {
    "gemm": _gemms((*_crossed(_DTYPES, _BIASES), "out=fp32")),
    "a8w8": _gemms((*_crossed(("", "q=int8"), _OUTS, _BIASES),)),
    "blockscale": _gemms(_OUTS),
    "a16w4": _gemms(_crossed(_DTYPES, _BIASES), awkward_k=4128),
    "a4w4": _gemms(_OUTS, awkward_k=4128),
    "quantize": General(
        usual=("m=4096 k=4096",),
        awkward=("m=2503 k=1000003 sliced=1", "m=2503 k=1000032 sliced=1"),
        kinds=(
            *(f"scheme={scheme}" for scheme in ("row", "tensor", "1x128", "128x128", "mxfp4")),
            "scheme=row q=int8",
        ),
    ),
    "conv": General(
        usual=(
            "n=32 c=256 h=28 k=256 r=3 g=256",
            "n=32 c=256 h=28 k=256 r=7 g=256",
            "n=32 c=256 h=28 k=256 r=3 g=32",
            "n=32 c=256 h=28 k=256 r=3",
        ),
        awkward=("n=60013 c=67 h=29 k=131 r=2 rw=3 s=2 d=2 sliced=1",),
        kinds=_crossed(_DTYPES, _BIASES),
    ),
    "moe": General(
        usual=tuple(f"t={t} d=4096 i=1024 e=64 top=4" for t in (1, 64, 4096)),
        awkward=("t=259 d=4099 i=1027 e=61 top=17 sliced=1", "t=259 d=4128 i=1056 e=61 top=17 sliced=1"),
        kinds=(
            *("", "q=fp16", "q=fp8", "q=int8", "q=fp8 scale=block", "q=mxfp4"),
            "q=mxfp4 act=swiglu interleaved=1 bias=1",
        ),
        flags=("mask",),
    ),
    "rope": General(
        usual=("b=1 t=4096 hq=32 hk=8 d=64", "b=1 t=4096 hq=32 hk=8 d=128"),
        awkward=("b=1 t=259 hq=3 hk=1 d=70 sliced=1",),
        kinds=_crossed(_DTYPES, ("", "ids=int32", "ids=int64")),
    ),
    "rope_2way": General(
        usual=("b=1 t=512 t1=4096 hq=24 hk=24 d=128",),
        awkward=("b=1 t=5 t1=259 hq=3 hk=1 d=70 sliced=1",),
        kinds=_crossed(_DTYPES, ("style=interleaved", "table=fp32")),
    ),
    "reduce": General(
        usual=("b=2 s=128 h=16 d=512", "b=256 s=8 h=16 d=512"),
        awkward=("b=5 s=9 h=3 d=67 sliced=1",),
        kinds=_crossed(_OUTS, ("", "mapped=1")),
    ),
}
