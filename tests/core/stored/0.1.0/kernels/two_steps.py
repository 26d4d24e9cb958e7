import triton
import triton.language as tl


@triton.jit
def dots(x, w, sums, n, k, BLOCK: tl.constexpr):
    row, column, steps = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    a = tl.load(x + row * k + steps, steps < k, 0.0).to(tl.float32)
    b = tl.load(w + column * k + steps, steps < k, 0.0).to(tl.float32)
    tl.store(sums + row * n + column, tl.sum(a * b))


@triton.jit
def narrow(sums, out):
    tl.store(out + tl.program_id(0), tl.load(sums + tl.program_id(0)))
