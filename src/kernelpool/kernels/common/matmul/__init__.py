"""The portable GEMM, in Triton, for every op whose operands `tl.dot` takes: 16-bit, fp8 and int8.

`kernel.py` is the device code, and `loop.py` its walk along K, which MoE shares. `manifest.py` has its
conditions and launch, and `space.py` the tilings worth racing.
"""
