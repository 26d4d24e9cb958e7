"""Hopper's warp-specialised GEMM, in Gluon, for every op whose operands wgmma takes as they are.

One warp copies tiles into a ring in shared memory by TMA, one prefetches into L2, two stage the scales and
the bias, and up to three warpgroups multiply. Blocks of a cluster share loads or split K between them.

| File | Job |
|---|---|
| `space.py` | which tilings are worth racing |
| `manifest.py` | the conditions and the launch |
| `geometry.py` | a tiling's layout of shared memory and registers |
| `kernel.py` | the entry point |
| `ring.py`, `loops.py`, `tight.py` | the stages in shared memory and the walk along K, which MoE shares |
| `schedule.py`, `producers.py`, `consumers.py`, `epilogue.py` | what its warps do |
| `ptx.py`, `wgmma.py` | the instructions that Gluon lacks |
"""
