"""The merge of attention partials. Kernels see the maps packed, and the facts `keep_out` and `keep_lse`."""

from kernelpool.kernels import ANY_GPU, ANYWHERE, CPU, NVIDIA

FAMILIES = {"eager": NVIDIA, "ragged": ANY_GPU, "plain": CPU}
DEFAULTS = (("eager", NVIDIA), ("ragged", ANY_GPU), ("plain", ANYWHERE))
