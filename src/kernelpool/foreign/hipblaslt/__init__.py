"""hipBLASLt's custom kernels: a `custom.config` block in the metadata of an assembly source."""

from kernelpool.foreign.hipblaslt.reader import load

__all__ = ["load"]
