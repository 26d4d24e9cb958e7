import itertools
import random

import pytest
import torch

import kernelpool as kp
from kernelpool.problem import parse_problem
from kernelpool.runtime import catalogue
from kernelpool.runtime.amd_identity import target_named
from kernelpool.runtime.op import Data, op_named
from kernelpool.tuner.gate import mismatch

FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
FUNCTIONS = {"a8w8": kp.gemm_a8w8, "blockscale": kp.gemm_a8w8_blockscale}
each_op = pytest.mark.parametrize("op", FUNCTIONS)


def make(op, m, n, k, place="cpu", batch=(), dtypes=(FN, FN)):
    """Small integers and powers of two, whose sums are exact in fp32."""
    x, w = (
        torch.randint(-2, 3, (*batch, rows, k), device=place).to(dtype)
        for rows, dtype in zip((m, n), dtypes, strict=True)
    )
    shapes = [(m, 1), (n, 1)] if op == "a8w8" else [(m, -(-k // 128)), (-(-n // 128), -(-k // 128))]
    return x, w, *(2.0 ** torch.randint(-2, 2, (*batch, *shape), device=place) for shape in shapes)


def exact(op, x, w, x_scale, w_scale, bias=None, dtype=torch.bfloat16):
    if op == "blockscale":
        rows, columns = (torch.arange(size, device=w.device) // 128 for size in w.shape[-2:])
        x_scale, w_scale = x_scale[..., columns], w_scale[..., rows[:, None], columns]
    product = (x.double() * x_scale) @ (w.double() * w_scale).mT
    return (product if bias is None else product + bias).to(dtype)


def within_poison(values, layout):
    """The values as a view of a larger tensor that is NaN elsewhere, or 127 for int8."""
    if layout == "transposed":
        return within_poison(values.mT, "padded").mT
    before, step, after = {
        "packed": (0, 1, 0),
        "padded": (16, 1, 16),
        "offset": (1, 1, 2),
        "stepped": (0, 2, 0),
    }[layout]
    stop = before + step * values.shape[-1]
    poison = torch.nan if values.is_floating_point() else 127
    whole = torch.full((*values.shape[:-1], stop + after), poison, device=values.device).to(values.dtype)
    return whole[..., before:stop:step].copy_(values)


def awkward_calls(op, place, count):
    draw = random.Random(3)
    layouts = ["packed", "padded", "offset", "stepped", "transposed"]
    pairs = [(FN, FN)] * 4 + [(FNUZ, FNUZ), (FN, FNUZ), (FNUZ, FN)] + [(torch.int8,) * 2] * 3 * (op == "a8w8")
    for _ in range(count):
        m, n, k = map(draw.choice, ([1, 3, 17, 68, 131], [1, 48, 101, 256, 264], [1, 53, 80, 256, 1104]))
        batch = draw.choice([(), (), (3,)])
        x, w, *scales = make(op, m, n, k, place, batch, draw.choice(pairs))
        scales = [within_poison(scale, draw.choice(layouts)) for scale in scales]
        dtype = draw.choice([torch.bfloat16, torch.bfloat16, torch.float16, torch.float32])
        if op == "a8w8":
            scales = [draw.choice([scale, scale, torch.tensor([0.5], device=place)]) for scale in scales]
            bias = torch.randint(-9, 9, (n,), device=place).to(draw.choice([dtype, torch.float32]))
            scales.append(draw.choice([None, within_poison(bias, "stepped")]))
        tensors = x, w, torch.zeros(*batch, m, n, device=place, dtype=dtype)
        x, w, out = map(within_poison, tensors, draw.choices(layouts, [8, 8, 1, 1, 1], k=3))
        yield (x, w, *scales), out


def check(op, inputs, out):
    assert FUNCTIONS[op](*inputs, out_dtype=out.dtype, out=out) is out
    assert torch.equal(out, exact(op, *inputs, dtype=out.dtype))
    assert out._base.isnan().sum() == out._base.numel() - out.numel()


def target_of(place):
    return kp.explain(kp.gemm_a8w8, *make("a8w8", 1, 16, 16, place)).target


@each_op
def test_awkward_shapes_and_layouts(op, place):
    for call in awkward_calls(op, place, 60 if target_of(place).vendor == "cpu" else 8):
        check(op, *call)


@pytest.mark.gpu
@each_op
@pytest.mark.parametrize("family", ["hopper", "skinny", "tiled", "vendor"])
def test_each_family_forced_on_awkward_calls(op, family):
    if not catalogue.runs_on(op, family, target_of("cuda")):
        pytest.skip("the family is for another chip")
    plain = make(op, 68, 256, 256, "cuda"), within_poison(torch.zeros(68, 256).bfloat16().cuda(), "packed")
    with kp.force(f"{op}.{family}"):
        check(op, *plain)
        for call in awkward_calls(op, "cuda", 12 if family in ("skinny", "tiled") else 80):
            try:
                check(op, *call)
            except ValueError as refusal:
                assert "is forced" in str(refusal)


def check_every_byte(op, dtypes, place):
    """Each byte of one flavour against a one of the other, on either side."""
    codes = torch.zeros(256, 16, dtype=torch.uint8, device=place)
    codes[:, 5] = torch.arange(256)
    for side in (0, 1):
        operands = [torch.ones(16, 16, device=place).to(dtype) for dtype in dtypes]
        operands[side] = codes.view(dtypes[side])
        scales = map(torch.ones_like, make(op, *map(len, operands), 16, place)[2:])
        found = FUNCTIONS[op](*operands, *scales, out_dtype=torch.float32)
        expected = operands[side][:, 5].float()
        torch.testing.assert_close(
            found[0] if side else found[:, 0], expected, rtol=0, atol=0, equal_nan=True
        )


@each_op
@pytest.mark.parametrize("dtypes", list(itertools.product((FN, FNUZ), repeat=2)), ids=str)
def test_every_byte_of_either_flavour(op, dtypes, place):
    check_every_byte(op, dtypes, place)


@pytest.mark.parametrize("arch", ["gfx90a", "gfx950", "gfx1201"])
@pytest.mark.parametrize("dtypes", [(FN, FN), (FN, FNUZ)], ids=str)
def test_every_byte_on_other_chips(arch, dtypes):
    pytest.importorskip("rocm")
    with kp.emulate(arch):
        check_every_byte("a8w8", dtypes, "cpu")


@pytest.mark.parametrize("k", [(1 << 17) - 16, 1 << 17])
def test_the_largest_int8_sums_do_not_wrap(k, place):
    x, one = torch.full((8, k), -128, dtype=torch.int8, device=place), torch.ones(1, device=place)
    assert (kp.gemm_a8w8(x, x, one, one, out_dtype=torch.float32) == k << 14).all()


@each_op
def test_small_products_are_not_lost_beside_a_large_sum(op, place):
    x, w = (torch.ones(rows, 4096, device=place) for rows in (8, 16))
    x[:, :128], w[:, :128] = 16, 16
    scales = map(torch.ones_like, make(op, 8, 16, 4096, place)[2:])
    found = FUNCTIONS[op](x.to(FN), w.to(FN), *scales, out_dtype=torch.float32)
    assert (found == 128 * 256 + 4096 - 128).all()


@pytest.mark.gpu
@each_op
@pytest.mark.parametrize("family", ["hopper", "skinny", "tiled"])
def test_weights_past_two_to_the_31_elements(op, family):
    if not catalogue.runs_on(op, family, target_of("cuda")):
        pytest.skip("the family is for another chip")
    x, tail, x_scale, tail_scale = make(op, 4, 128, 4096, "cuda")
    w = torch.zeros((1 << 19) + 128, 4096, device="cuda", dtype=FN)
    w[-128:] = tail
    with kp.force(f"{op}.{family}"):
        y = FUNCTIONS[op](x, w, x_scale, tail_scale.repeat(len(w) // 128, 1))
    assert torch.equal(y[:, -128:], exact(op, x, tail, x_scale, tail_scale)) and not y[:, :-128].any()


@each_op
@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (2, 3), (2, 1, 3)])
def test_leading_dimensions(op, shape, place):
    x, w, x_scale, w_scale = make(op, torch.Size(shape).numel(), 8, 144, place)
    for first in (0, max(len(shape) - 1, 0)):
        rows, scales = (t.view(*shape, t.shape[1]).transpose(0, first) for t in (x, x_scale))
        assert torch.equal(FUNCTIONS[op](rows, w, scales, w_scale), exact(op, rows, w, scales, w_scale))


def test_empty_k_gives_the_bias():
    bias = torch.arange(5.0)
    assert torch.equal(kp.gemm_a8w8(*make("a8w8", 3, 5, 0), bias), bias.bfloat16().expand(3, 5))
    assert torch.equal(kp.gemm_a8w8_blockscale(*make("blockscale", 3, 5, 0)), torch.zeros(3, 5).bfloat16())


@each_op
def test_aiters_shuffled_weights_are_honoured(op, place):
    x, w, *scales = make(op, 5, 48, 160, place)
    n, k = torch.arange(48, device=place)[:, None], torch.arange(160, device=place)
    shuffled = torch.empty(48 * 160, dtype=torch.uint8, device=place)
    shuffled[n // 16 * 16 * 160 + k // 16 * 256 + n % 16 * 16 + k % 16] = w.view(torch.uint8)
    shuffled = shuffled.view(48, 160).view(FN)
    shuffled.is_shuffled = True
    assert torch.equal(FUNCTIONS[op](x, shuffled, *scales), exact(op, x, w, *scales))


@pytest.mark.parametrize(
    ("op", "schemes"), [("a8w8", ("row", "tensor")), ("blockscale", ("1x128", "128x128"))]
)
def test_quantised_inputs_give_nearly_the_dense_product(op, schemes):
    x, w = torch.randn(2, 9, 300), torch.randn(130, 300)
    (xq, x_scale), (wq, w_scale) = map(kp.quantize, (x, w), schemes)
    assert (FUNCTIONS[op](xq, wq, x_scale, w_scale) - x @ w.T).norm() < 0.05 * (x @ w.T).norm()


@each_op
@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"x": torch.zeros(4, 32)}, TypeError),
        ({"x": torch.zeros(4, 32).to(torch.float8_e5m2)}, TypeError),
        ({"x": torch.zeros(4, 33).to(FN)}, ValueError),
        ({"w": torch.zeros(4, 32, dtype=torch.int8)}, TypeError),
        ({"x_scale": None}, TypeError),
        ({"x_scale": torch.ones(4, 1).half()}, TypeError),
        ({"x_scale": torch.ones(1, 4)}, ValueError),
        ({"w_scale": torch.ones(4)}, ValueError),
        ({"out_dtype": torch.int32}, TypeError),
        ({"out": torch.zeros(4, 4)}, TypeError),
    ],
)
def test_bad_arguments_are_named(op, change, error):
    arguments = dict(zip(("x", "w", "x_scale", "w_scale"), make(op, 4, 4, 32), strict=True))
    with pytest.raises(error, match=rf"^{next(iter(change))}\b"):
        FUNCTIONS[op](**arguments | change)


@each_op
def test_compiles_with_any_number_of_rows(op):
    compiled = torch.compile(FUNCTIONS[op], fullgraph=True, dynamic=True, backend="aot_eager")
    for m in (3, 10):
        inputs = make(op, m, 130, 200)
        assert torch.equal(compiled(*inputs), exact(op, *inputs))


@each_op
def test_listed_flavours_resolve_to_the_native_one(op):
    problem = parse_problem(op, "m=1 n=16 k=16 q=float8_e4m3fn")
    native = problem.native(target_named("gfx942"))
    assert native.q == "fp8fnuz" and native.native(target_named("gfx950")) == problem


@each_op
def test_the_bound_refuses_a_sum_that_lacks_one_product(op):
    definition = op_named(op)
    call = definition.example(parse_problem(op, "m=8 n=64 k=4096"), Data("cpu"))
    (expected,), (x, *rest) = definition.reference(*call.flat), call.tensors[:4]
    assert mismatch("out", FUNCTIONS[op](x, *rest), expected) is None
    x[:, -1] = 0
    assert mismatch("out", FUNCTIONS[op](x, *rest), expected)
