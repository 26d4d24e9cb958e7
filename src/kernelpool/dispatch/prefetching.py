"""In a CUDA graph, a GEMM's weights start to arrive in L2 while the small kernels before it run.

A decoder spends much of each step in norms and the like, during which the memory is idle. The prefetch is a
branch of the graph, since a kernel does not end before its prefetches do.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from kernelpool.build import Built, build
from kernelpool.kernels.common.describe import has_dependent_launch
from kernelpool.manifest.arguments import pack_scalars
from kernelpool.manifest.matcher import grid_of
from kernelpool.runtime import packs
from kernelpool.runtime.cuda import CudaDriver
from kernelpool.runtime.cuda_capture import Capture
from kernelpool.runtime.device import Device
from kernelpool.runtime.plan import Plan
from kernelpool.runtime.settings import is_set
from kernelpool.runtime.site import WIDEST_ALIGNMENT, Site

_LEAST_BYTES = 2 << 20
_MOST_FLOPS_A_BYTE = 256
# Fitted to decoders on an H100.
_SMALL_KERNEL_BLOCKS = 64
_MOST_KERNELS_AHEAD = 8
_BYTES_A_KERNEL, _MOST_BYTES = 4 << 20, 20 << 20

_latest_gemm: dict[int, list[int]] = {}  # by stream, its node. Whatever its grid, it keeps the memory busy.


def with_prefetch(plan: Plan, site: Site, device: Device) -> Plan:
    """The plan itself, unless reading `w` is most of its work."""
    driver = device.driver
    if not (isinstance(driver, CudaDriver) and _streams_weights(site) and _may_prefetch(site)):
        return plan
    slot, is_capturing = site.op.tensors.index("w"), torch._C._cuda_isCurrentStreamCapturing

    def run(tensors: Sequence[Any], addresses: list[int]) -> Any:
        if not is_capturing():
            return plan(tensors, addresses)
        stream = driver.current_stream()
        capture = Capture(driver, stream)
        start, count = small_kernels_before(capture, _latest_gemm.get(stream, []))
        if count:
            built = _warmer(site.target.arch)
            (image,), (launch,) = built.images, built.manifest.launches
            wanted = min(count * _BYTES_A_KERNEL, _MOST_BYTES)
            facts = {"address": addresses[slot], "size": site.facts["w.span"], "wanted": wanted}
            warm = driver.launcher(image, launch, grid_of(launch, facts), pack_scalars(launch.args, facts))
            with capture.branch_after(start):
                warm(stream)
        outputs = plan(tensors, addresses)
        _latest_gemm[stream] = capture.tail()
        return outputs

    return run


def small_kernels_before(capture: Capture, stop: list[int]) -> tuple[list[int], int]:
    """The nodes that the chain of small kernels at the capture's end waits for, and its length."""
    start, count = capture.tail(), 0
    while len(start) == 1 and start != stop and count < _MOST_KERNELS_AHEAD:
        blocks = capture.blocks(start[0])
        if blocks is None or blocks > _SMALL_KERNEL_BLOCKS:
            break
        start, count = capture.parents(start[0]), count + 1
    return start, count


def _streams_weights(site: Site) -> bool:
    size, problem = site.facts.get("w.span", 0), site.problem
    return bool(
        max(_LEAST_BYTES, problem.traffic // 2) <= size <= problem.traffic
        and problem.flops <= _MOST_FLOPS_A_BYTE * size
        and site.facts["w.align"] == WIDEST_ALIGNMENT
    )


def _may_prefetch(site: Site) -> bool:
    """Where a pack serves, nothing may be compiled."""
    is_packed = packs.tables_for(site.target.arch, site.op.name) or packs.why_no_compiler()
    return has_dependent_launch(site.target) and not (is_packed or is_set("KERNELPOOL_NO_PREFETCH"))


@functools.cache
def _warmer(arch: str) -> Built:
    from kernelpool.kernels.common import cache_warming  # only here, since it imports Triton

    return build(cache_warming.MANIFEST, arch)
