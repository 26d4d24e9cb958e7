"""A tiled GEMM in Triton, for either vendor."""

# kernelpool: 1
# op: gemm
# origin: kernelpool examples
# version: "1"
# parameters: {DTYPE: [bf16, fp16], TILE: [32, 64]}
# grid: ["cdiv(m, TILE)", "cdiv(n, TILE)"]
# args:
#   - {name: x, type: "*{DTYPE}", value: x}
#   - {name: w, type: "*{DTYPE}", value: w}
#   - {name: out, type: "*{DTYPE}", value: out}
#   - {name: m, type: i32, value: m}
#   - {name: n, type: i32, value: n}
#   - {name: k, type: i32, value: k}

import triton
import triton.language as tl


@triton.jit
def tiles(x, w, out, m, n, k, TILE: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, k, 32):
        steps = start + tl.arange(0, 32)
        a = tl.load(x + rows * k + steps[None, :], (rows < m) & (steps[None, :] < k), 0.0)
        b = tl.load(w + columns * k + steps[:, None], (columns < n) & (steps[:, None] < k), 0.0)
        total = tl.dot(a, b, total)
    tl.store(out + rows * n + columns, total, (rows < m) & (columns < n))
