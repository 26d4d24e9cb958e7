"""The merge of attention partials. Kernels see the maps packed, and the facts `keep_out` and `keep_lse`."""

from kernelpool.kernels import ANY_GPU, ANYWHERE, CPU, DEPENDENT_LAUNCH

FAMILIES = {"eager": DEPENDENT_LAUNCH, "ragged": ANY_GPU, "plain": CPU}
DEFAULTS = (("eager", "b * q * h <= 2 * cus"), ("ragged", ANY_GPU), ("plain", ANYWHERE))
