"""Hopper has two kernels, and one family so that their tilings are ranked together.

Both load by TMA and decode weights into the registers that wgmma reads. `teams` is for small outputs, and
`persistent` for large ones.
"""

import math
from collections.abc import Iterator
from typing import Any

from kernelpool.kernels.common.describe import Parameters
from kernelpool.kernels.gemm_a16w4 import persistent_space, teams_space
from kernelpool.kernels.gemm_a16w4.operands import Operands
from kernelpool.kernels.gemm_a16w4.persistent import persistent_manifest
from kernelpool.kernels.gemm_a16w4.teams import teams_manifest
from kernelpool.manifest import Manifest
from kernelpool.manifest.codec import changed_fields
from kernelpool.ops.schemas.gemm_a16w4 import Mxfp4Gemm
from kernelpool.target import Target

_NEAR_ENOUGH = 1.3  # times the best score
_LARGEST_FOR_TEAMS = 128 * 128  # the persistent kernel is never much slower on a larger tile


def kernel(persistent: int = 0, **parameters: Any) -> Manifest:
    operands = Operands(**{name: parameters.pop(name) for name in vars(Operands()) if name in parameters})
    if persistent:
        return persistent_manifest(operands, persistent_space.Tiling(**parameters))
    return teams_manifest(operands, teams_space.Tiling(**parameters))


def space(problem: Mxfp4Gemm, target: Target) -> Iterator[Parameters]:
    if not problem.is_streamable:
        return
    persistent = persistent_space.best(problem, target)
    scores = teams_space.best(problem, target, _LARGEST_FOR_TEAMS if persistent else math.inf) | persistent
    limit, operands = _NEAR_ENOUGH * min(scores.values()), changed_fields(Operands.of(problem))
    for tiling in sorted(scores, key=scores.__getitem__):
        if scores[tiling] <= limit:
            yield {
                "persistent": tiling in persistent,
                **changed_fields(tiling),
                **operands,
            }
