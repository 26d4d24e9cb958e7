"""A warp for each element of the output, in Gluon."""

# kernelpool: 1
# op: gemm
# origin: kernelpool examples
# version: "1"
# targets: [nvidia, gfx1201]
# options: {num_warps: 1}
# grid: [n, m]
# args:
#   - {name: x, type: "*fp32", value: x}
#   - {name: w, type: "*fp32", value: w}
#   - {name: out, type: "*fp32", value: out}
#   - {name: n, type: i32, value: n}
#   - {name: k, type: i32, value: k}

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def dots(x, w, out, n, k):
    row, column = gl.program_id(1), gl.program_id(0)
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
    lanes, sums = gl.arange(0, 32, layout), gl.zeros([32], gl.float32, layout)
    for start in range(0, k, 32):
        at = start + lanes
        sums += gl.load(x + row * k + at, at < k, 0.0) * gl.load(w + column * k + at, at < k, 0.0)
    gl.store(out + row * n + column, gl.sum(sums, 0))
