"""The portable GEMM, in Triton, for every op whose operands `tl.dot` takes: 16-bit, fp8 and int8.

`kernel.py` is the device code, `manifest.py` its conditions and launch, `space.py` the tilings worth racing.
"""
