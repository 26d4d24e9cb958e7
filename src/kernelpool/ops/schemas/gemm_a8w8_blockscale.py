"""The problem of an fp8 GEMM with a scale for each 1x128 block of x and each 128x128 block of w."""

from dataclasses import dataclass

from kernelpool.ops.schemas.gemm_a8w8 import CHOICES, EightBitGemm

BLOCK = 128


def blocks(size: int) -> int:
    return (size + BLOCK - 1) // BLOCK


@dataclass(frozen=True)
class GemmBlockscale(EightBitGemm):
    op = "blockscale"
    function = "gemm_a8w8_blockscale"
    choices = CHOICES

    column_scales: bool = False  # x_scale is stored column-major

    @property
    def scale_count(self) -> int:
        return (self.m + blocks(self.n)) * blocks(self.k)
