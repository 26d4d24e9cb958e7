"""The classes of dtypes that problems choose from, by name."""

HALVES = ("bf16", "fp16")
FLOATS = (*HALVES, "fp32")
FP8 = ("fp8", "fp8fnuz")
EIGHT_BITS = (*FP8, "int8")
