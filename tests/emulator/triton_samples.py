"""Small Triton kernels that between them use what real kernels use."""

import triton
import triton.language as tl


@triton.jit
def matmul(x, w, out, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, ACC: tl.constexpr):
    m = tl.program_id(0) * BM + tl.arange(0, BM)
    n = tl.program_id(1) * BN + tl.arange(0, BN)
    acc = tl.zeros((BM, BN), ACC)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        a = tl.load(x + m[:, None] * K + k[None, :], (m[:, None] < M) & (k[None, :] < K), 0.0)
        b = tl.load(w + n[None, :] * K + k[:, None], (n[None, :] < N) & (k[:, None] < K), 0.0)
        acc = tl.dot(a, b, acc, out_dtype=ACC)
    tl.store(out + m[:, None] * N + n[None, :], acc, (m[:, None] < M) & (n[None, :] < N))


@triton.jit
def split_matmul(x, w, out, partial, counter, M, N, K, B: tl.constexpr, SPLITS: tl.constexpr):
    split = tl.program_id(1)
    m = tl.arange(0, B)
    n = tl.program_id(0) * B + tl.arange(0, B)
    acc = tl.zeros((B, B), tl.float32)
    for start in range(split * B, K, SPLITS * B):
        k = start + tl.arange(0, B)
        a = tl.load(x + m[:, None] * K + k[None, :], (m[:, None] < M) & (k[None, :] < K), 0.0)
        b = tl.load(w + n[None, :] * K + k[:, None], (n[None, :] < N) & (k[:, None] < K), 0.0)
        acc = tl.dot(a, b, acc)
    place = m[:, None] * N + n[None, :]
    inside = (m[:, None] < M) & (n[None, :] < N)
    tl.store(partial + split * M * N + place, acc, inside)
    tl.debug_barrier()
    if tl.atomic_add(counter + tl.program_id(0), 1) == SPLITS - 1:
        total = tl.zeros((B, B), tl.float32)
        for other in range(SPLITS):
            total += tl.load(partial + other * M * N + place, inside, 0.0, cache_modifier=".cg")
        tl.store(out + place, total, inside)
        tl.atomic_xchg(counter + tl.program_id(0), 0)


@triton.jit
def scaled_matmul(x, w, x_scale, w_scale, out, K, B: tl.constexpr, BK: tl.constexpr, X: tl.constexpr):
    rows = tl.arange(0, B)[:, None]
    PER_BYTE: tl.constexpr = 2 if X == "e2m1" else 1
    acc = tl.zeros((B, B), tl.float32)
    for start in range(0, K, BK):
        a = tl.load(x + rows * (K // PER_BYTE) + start // PER_BYTE + tl.arange(0, BK // PER_BYTE)[None, :])
        b = tl.load(w + rows * (K // 2) + start // 2 + tl.arange(0, BK // 2)[None, :])
        scales = rows * (K // 32) + start // 32 + tl.arange(0, BK // 32)[None, :]
        a_scale = None if X == "bf16" else tl.load(x_scale + scales)
        acc = tl.dot_scaled(a, a_scale, X, b.T, tl.load(w_scale + scales), "e2m1", acc)
    tl.store(out + rows * B + tl.arange(0, B)[None, :], acc)


@triton.jit
def convert(x, out, n, B: tl.constexpr):
    i = tl.program_id(0) * B + tl.arange(0, B)
    tl.store(out + i, tl.load(x + i, i < n).to(out.dtype.element_ty), i < n)


@triton.jit
def functions(x, y, out, n, B: tl.constexpr):
    i = tl.program_id(0) * B + tl.arange(0, B)
    a, b = tl.load(x + i, i < n), tl.load(y + i, i < n)
    results = (
        tl.exp(a), tl.log(tl.abs(a)), tl.erf(a), tl.sigmoid(a), tl.sqrt(tl.abs(a)), tl.rsqrt(tl.abs(a)),
        a / b, tl.floor(a), tl.ceil(a), tl.sin(a), tl.cos(a), tl.clamp(a, -1.0, 1.0), tl.exp2(a),
        tl.sqrt_rn(tl.abs(a)), tl.maximum(a, b, tl.PropagateNan.ALL), tl.where(a > b, a - b, a * b),
    )  # fmt: skip
    for row in tl.static_range(len(results)):
        tl.store(out + row * n + i, results[row], i < n)


@triton.jit
def arithmetic(x, y, out, n, B: tl.constexpr):
    i = tl.program_id(0) * B + tl.arange(0, B)
    a, b = tl.load(x + i, i < n, 1), tl.load(y + i, i < n, 1)
    results = (
        a + b, a - b, a * b, tl.minimum(a, b), tl.maximum(a, b), tl.abs(a), tl.where(a < b, a, -b),
        tl.where(a == b, b, a + a), a * b + a,
    )  # fmt: skip
    for row in tl.static_range(len(results)):
        tl.store(out + row * n + i, results[row], i < n)


@triton.jit
def integers(x, y, out, n, B: tl.constexpr):
    i = tl.program_id(0) * B + tl.arange(0, B)
    a, b = tl.load(x + i, i < n, 1), tl.load(y + i, i < n, 1)
    uniform = tl.load(x) // tl.load(y) + tl.load(x + 1) % tl.load(y + 1)
    results = (a // b, a % b, a // 7, a >> (b & 7), a << (b & 7), (a & b) ^ ~(a | 5), a + uniform)
    for row in tl.static_range(len(results)):
        tl.store(out + row * n + i, results[row], i < n)


@triton.jit
def row_statistics(x, softmax, normed, argmax, rows, columns, R: tl.constexpr, C: tl.constexpr):
    r = tl.program_id(0) * R + tl.arange(0, R)
    c = tl.arange(0, C)
    place = r[:, None] * columns + c[None, :]
    inside = (r[:, None] < rows) & (c[None, :] < columns)
    a = tl.load(x + place, inside, float("-inf")).to(tl.float32)
    weights = tl.exp(a - tl.max(a, 1)[:, None])
    tl.store(softmax + place, weights / tl.sum(weights, 1)[:, None], inside)
    tl.store(argmax + r, tl.argmax(a, 1), r < rows)
    a = tl.where(inside, a, 0.0)
    tl.store(normed + place, a * tl.rsqrt(tl.sum(a * a, 1) / columns + 1e-6)[:, None], inside)


@triton.jit
def routing(ids, ordered, running, counts, B: tl.constexpr, BINS: tl.constexpr):
    i = tl.arange(0, B)
    a = tl.load(ids + i)
    tl.store(ordered + i, tl.sort(a))
    tl.store(running + i, tl.cumsum(a, 0))
    tl.store(counts + tl.arange(0, BINS), tl.histogram(a, BINS))


@triton.jit
def scatter(index, x, total, largest, n, B: tl.constexpr):
    i = tl.program_id(0) * B + tl.arange(0, B)
    where, a = tl.load(index + i, i < n), tl.load(x + i, i < n)
    tl.atomic_add(total + where, a, i < n, sem="relaxed")
    tl.atomic_max(largest + where, a.to(largest.dtype.element_ty), i < n, sem="relaxed")


@triton.jit
def divide(x, y, out, n, B: tl.constexpr):
    i = tl.program_id(0) * B + tl.arange(0, B)
    tl.store(out + i, tl.div_rn(tl.load(x + i, i < n), tl.load(y + i, i < n)), i < n)


@triton.jit
def relay(flags, out, LAST: tl.constexpr):
    """Each block waits for the next one, and adds one to what it gave."""
    i = tl.program_id(0)
    value = 0
    if i < LAST:
        while value == 0:
            value = tl.atomic_add(flags + i + 1, 0)
    tl.store(out + i, value + 1)
    tl.atomic_xchg(flags + i, value + 1)
