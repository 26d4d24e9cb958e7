"""A kernel that asks for `wanted` of the `size` bytes at `address` to be brought into L2.

They are spread evenly, so that the kernel which then reads them all keeps L2 and the memory busy at once.
"""

import triton
import triton.language as tl

from kernelpool.kernels.common.dependent import prefetch_rows
from kernelpool.kernels.common.describe import ints, launch
from kernelpool.manifest import Manifest

_BLOCKS = 10  # more would flood the memory, and hold up the kernels that run beside this one
_PITCH = 1 << 19


@triton.jit
def warm(address: tl.tensor, pieces: tl.tensor, pitch: tl.tensor, length: tl.tensor) -> None:
    block, blocks = tl.program_id(0), tl.num_programs(0)
    first = address.to(tl.pointer_type(tl.int8))
    for piece in range(block, pieces, 256 * blocks):
        prefetch_rows(first + piece * pitch, blocks * pitch, tl.cdiv(pieces - piece, blocks), length)


_ARGS = [
    *ints("address", pitch=_PITCH, wide=True),
    *ints(pieces=f"size // {_PITCH}", length=f"min(wanted, size) * {_PITCH} // size // 256 * 256"),
]
MANIFEST = Manifest(name="cache_warming", launches=(launch(warm, [_BLOCKS], _ARGS, {}),))
