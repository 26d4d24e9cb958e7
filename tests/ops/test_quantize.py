"""`quantize`, bit for bit against numpy and ml_dtypes, one group at a time."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch

import kernelpool as kp

FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
FORMATS = {
    FN: (ml_dtypes.float8_e4m3fn, 448),
    FNUZ: (ml_dtypes.float8_e4m3fnuz, 240),
    torch.int8: (np.int8, 127),
}
SCHEMES = ["tensor", "row", "1x128", "128x128"]


def eight_bit_reference(x, scheme, dtype):
    (kind, largest), x = FORMATS[dtype], x.float().cpu().numpy()
    down, across = {"tensor": x.shape, "row": (1, x.shape[1]), "1x128": (1, 128), "128x128": (128, 128)}[
        scheme
    ]
    q = np.zeros(x.shape, kind)
    scales = np.full((-(-x.shape[0] // down), -(-x.shape[1] // across)), np.nan, np.float32)
    for i, j in np.ndindex(scales.shape):
        group = np.s_[i * down : (i + 1) * down, j * across : (j + 1) * across]
        if np.isfinite(amax := np.abs(x[group]).max()):
            scales[i, j] = max(amax / np.float32(largest), 2.0**-126) if amax else 1
            q[group] = np.rint(x[group] / scales[i, j]) if kind is np.int8 else x[group] / scales[i, j]
    return q.view(np.uint8), scales.reshape(1) if scheme == "tensor" else scales


def mxfp4_reference(x, rounding):
    groups = x.double().cpu().numpy().reshape(-1, 32)
    codes, scales = np.zeros(groups.shape, ml_dtypes.float4_e2m1fn), np.full(len(groups), 255, np.uint8)
    for index, group in enumerate(groups):
        if np.isfinite(amax := max(np.abs(group).max(), 2.0**-140)):
            power = math.ceil(math.log2(amax / 6)) if rounding == "up" else math.floor(math.log2(amax)) - 2
            scales[index] = max(power + 127, 0)
            codes[index] = np.clip(group / 2.0 ** max(power, -127), -6, 6)
    codes = codes.view(np.uint8).reshape(x.shape)
    return codes[:, 0::2] | codes[:, 1::2] << 4, scales.reshape(len(x), -1)


def assert_bits(found, expected):
    np.testing.assert_array_equal(found[0].view(torch.uint8).cpu().numpy(), expected[0], strict=True)
    np.testing.assert_array_equal(found[1].cpu().numpy(), expected[1], strict=True)


def awkward(m, k, dtype, *, finite=False):
    """Rows of every size, ties, zeros of both signs, values that round to minus zero, and the non-finite."""
    generator = torch.Generator().manual_seed(m)
    x = torch.randn(m, k, generator=generator) * torch.exp2(torch.randint(-9, 9, (m, 1), generator=generator))
    limits = torch.finfo(dtype)
    x[0], x[1] = 0, torch.randint(-56, 57, (k,), generator=generator) / 8
    x[2, 0::2], x[2, 1::2], x[2, 0] = -1e-7, -0.0, 100
    x[3] = x[1] * limits.tiny / 4
    if not finite:
        x[4] = x[1] / 7 * limits.max
        x[-1, -1], x[-2, k // 2], x[-3, 0] = torch.nan, torch.inf, -torch.inf
    return x.to(dtype)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    ("dtype", "source"), [(FN, torch.bfloat16), (FNUZ, torch.float32), (torch.int8, torch.float16)]
)
def test_eight_bit_schemes_on_awkward_values(place, scheme, dtype, source):
    for finite in (True, False):
        x = awkward(131, 264, source, finite=finite).to(place)
        assert_bits(kp.quantize(x, scheme, dtype), eight_bit_reference(x, scheme, dtype))


@pytest.mark.parametrize("rounding", ["ocp", "up"])
@pytest.mark.parametrize("source", [torch.bfloat16, torch.float32])
def test_mxfp4_on_awkward_values(place, rounding, source):
    x = awkward(19, 352, source).to(place)
    assert_bits(kp.quantize(x, "mxfp4", rounding=rounding), mxfp4_reference(x, rounding))


@pytest.mark.parametrize("scheme", [*SCHEMES, "mxfp4"])
def test_nothing_outside_a_view_is_read(place, scheme):
    k = 96 if scheme == "mxfp4" else 101
    whole = torch.full((2 * k + 3, 12), torch.nan, dtype=torch.bfloat16, device=place)
    x = whole[1:-2:2, 2:-1].T.copy_(awkward(9, k, torch.bfloat16, finite=True))
    expected = mxfp4_reference(x, "ocp") if scheme == "mxfp4" else eight_bit_reference(x, scheme, FN)
    assert_bits(kp.quantize(x, scheme, None if scheme == "mxfp4" else FN), expected)


def test_rows_too_long_for_registers(place):
    x = awkward(8, 40008, torch.bfloat16).to(place)
    assert_bits(kp.quantize(x, "row", FN), eight_bit_reference(x, "row", FN))


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["cluster", "two_pass"])
@pytest.mark.parametrize(("m", "k", "dtype"), [(9, 16392, torch.int8), (300, 65536, FN), (9, 262136, FNUZ)])
def test_the_pieces_of_a_long_row_share_one_scale(family, m, k, dtype):
    if family == "cluster" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    x = awkward(m, k, torch.bfloat16).cuda()
    with kp.force(f"quantize.{family}"):
        assert_bits(kp.quantize(x, "row", dtype), eight_bit_reference(x, "row", dtype))


def test_each_matrix_of_a_batch_has_its_own_blocks(place):
    x = awkward(2 * 130, 264, torch.bfloat16).to(place).view(2, 130, 264)
    q, scale = kp.quantize(x, "128x128", FN)
    for index in range(2):
        assert_bits((q[index], scale[index]), eight_bit_reference(x[index], "128x128", FN))


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", [*SCHEMES, "mxfp4"])
def test_past_2_to_the_31_elements(scheme):
    x = torch.zeros((1 << 19) + 128, 4096, dtype=torch.bfloat16, device="cuda")
    x[-128:].normal_()
    for whole, tail in zip(kp.quantize(x, scheme), kp.quantize(x[-128:], scheme), strict=True):
        assert torch.equal(whole[-len(tail) :].view(torch.uint8), tail.view(torch.uint8))


def test_the_default_fp8_is_the_devices_own():
    x = torch.ones(2, 8)
    assert kp.quantize(x, "row")[0].dtype == FN
    with kp.emulate("gfx942"):
        assert kp.quantize(x, "row")[0].dtype == FNUZ


def test_mxfp4_in_torchs_own_dtypes(place):
    x = awkward(8, 64, torch.bfloat16).to(place)
    data, scale = kp.quantize(x, "mxfp4", torch.float4_e2m1fn_x2)
    assert (data.dtype, scale.dtype) == (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)
    assert_bits((data, scale.view(torch.uint8)), mxfp4_reference(x, "ocp"))


@pytest.mark.parametrize(
    ("shape", "scheme", "scales"),
    [
        ((0, 8), "tensor", (1,)),
        ((3, 0), "row", (3, 1)),
        ((0, 130), "1x128", (0, 2)),
        ((2, 0), "mxfp4", (2, 0)),
    ],
)
def test_empty_tensors(shape, scheme, scales):
    q, scale = kp.quantize(torch.zeros(shape), scheme)
    assert q.shape == shape and torch.equal(scale, torch.ones(scales, dtype=scale.dtype))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_compiles_whole(scheme):
    compiled = torch.compile(
        lambda x: kp.quantize(x, scheme), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    x = awkward(9, 200, torch.bfloat16)
    assert_bits(compiled(x), eight_bit_reference(x, scheme, FN))


@pytest.mark.parametrize(
    ("arguments", "error", "named"),
    [
        ({"x": torch.ones(2, 32).int()}, TypeError, "x must be"),
        ({"x": [1.0]}, TypeError, "x must be"),
        ({"scheme": "column"}, ValueError, "scheme must be"),
        ({"dtype": torch.float8_e5m2}, TypeError, "dtype must be"),
        ({"scheme": "mxfp4", "dtype": FN}, TypeError, "dtype must be"),
        ({"scheme": "mxfp4", "x": torch.ones(2, 48)}, ValueError, "multiple of 32"),
        ({"scheme": "128x128", "x": torch.ones(4)}, ValueError, "2 or more dimensions"),
        ({"rounding": "up"}, ValueError, "rounding must be"),
    ],
)
def test_bad_arguments_are_named(arguments, error, named):
    with pytest.raises(error, match=named):
        kp.quantize(**{"x": torch.ones(2, 32), "scheme": "row", **arguments})
