"""Layouts and results are written out here from AITER's contracts, without our own codecs."""

import pytest
import torch
from torch.nn import functional

import kernelpool as kp
from kernelpool import aiter

FP8, FP4_VALUES = torch.float8_e4m3fn, torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def small(*shape, dtype=torch.bfloat16):
    return torch.randint(-3, 4, shape).to(dtype)


def powers(*shape):
    return 2.0 ** torch.randint(-2, 2, shape)


def assert_rounds_to(result, exact, dtype=torch.bfloat16):
    torch.testing.assert_close(result, exact.to(dtype), rtol=0, atol=0)


def shuffled(w):
    n, k = torch.meshgrid(*map(torch.arange, w.shape), indexing="ij")
    place = n // 16 * 16 * w.shape[1] + k // 16 * 256 + n % 16 * 16 + k % 16
    flat = torch.zeros(w.numel(), dtype=torch.uint8).index_put_((place,), w.view(torch.uint8))
    return flat.view(w.shape).view(w.dtype)


def dequantised_fp4(data, scale):
    codes = torch.stack((data.view(torch.uint8) & 15, data.view(torch.uint8) >> 4), -1).flatten(-2).long()
    values = FP4_VALUES[codes & 7] * (1 - 2 * (codes >> 3))
    return values * 2.0 ** (scale.view(torch.uint8).float() - 127).repeat_interleave(32, -1)


@pytest.mark.parametrize("otype", [None, torch.float32, torch.float16])
def test_dense_gemm(otype):
    x, w, bias = small(2, 3, 64), small(32, 64), small(32)
    exact = x.float() @ w.float().T + bias
    for weights in (w, aiter.shuffle_weight(w)):
        assert_rounds_to(aiter.tgemm.mm(x, weights=weights, bias=bias, otype=otype), exact, otype or x.dtype)
    assert_rounds_to(aiter.batched_gemm_bf16_CK(x, x), x.float() @ x.float().mT)


def test_row_scaled_gemm():
    x, w, xs, ws, bias = (
        small(3, 64, dtype=FP8),
        small(32, 64, dtype=FP8),
        powers(3, 1),
        powers(32, 1),
        small(32),
    )
    exact = (x.float() * xs) @ (w.float() * ws).T
    assert_rounds_to(aiter.gemm_a8w8(x, w, xs, ws.T, bias[None]), exact + bias)
    assert torch.equal(aiter.shuffle_weight(w).view(torch.uint8), shuffled(w).view(torch.uint8))
    padded = functional.pad(w.float(), (0, 32)).to(FP8)
    for weights in (w, padded):
        assert_rounds_to(aiter.gemm_a8w8_bpreshuffle(x, shuffled(weights), xs, ws), exact)
    assert_rounds_to(aiter.tgemm.mm(x, w, None, torch.bfloat16, xs[0]), x.float() * xs[0] @ w.float().T)


def test_block_scaled_gemm_with_either_order_of_scales():
    x, w, xs, ws = small(3, 256, dtype=FP8), small(128, 256, dtype=FP8), powers(3, 2), powers(1, 2)
    exact = (x.float() * xs.repeat_interleave(128, 1)) @ (w.float() * ws.repeat_interleave(128, 1)).T
    assert_rounds_to(aiter.gemm_a8w8_blockscale(x, w, xs, ws), exact)
    for by_column in (xs.T.contiguous().view(3, 2), xs.T.contiguous().T):
        assert_rounds_to(aiter.gemm_a8w8_blockscale_bpreshuffle(x, shuffled(w), by_column, ws), exact)


def test_mxfp4_gemm_plain_and_shuffled():
    x, w = small(5, 128), small(32, 128)
    (xq, xs), (wq, ws) = aiter.per_1x32_f4_quant(x), aiter.per_1x32_f4_quant(w)
    assert torch.equal(dequantised_fp4(xq, xs), x.float())
    exact = x.float() @ w.float().T
    assert_rounds_to(aiter.gemm_afp4wfp4(xq, wq, xs, ws), exact)
    scales = aiter.per_1x32_f4_quant(x, shuffle=True)[1], aiter.e8m0_shuffle(ws)
    assert scales[0].shape == (256, 8)
    assert_rounds_to(aiter.gemm_a4w4(xq, shuffled(wq), *scales), exact)
    with pytest.raises(NotImplementedError, match="alpha"):
        aiter.gemm_a4w4(xq, shuffled(wq), *scales, alpha=2.0)


def test_eight_bit_quantisers_default_to_int8():
    x = torch.randn(3, 256)
    for quantise, groups in (
        (aiter.per_tensor_quant, 1),
        (aiter.pertoken_quant, 3),
        (aiter.per_group_quant_hip, 6),
    ):
        q, scale = quantise(x)
        torch.testing.assert_close(scale.flatten(), x.view(groups, -1).abs().amax(1) / 127)
        assert q.dtype == torch.int8
        assert (x.view(groups, -1) / scale.reshape(-1, 1) - q.view(groups, -1)).abs().max() <= 0.501
    assert torch.equal(aiter.per_group_quant_hip(x, transpose_scale=True)[1].view(2, 3), scale.T)


def test_moe():
    x, ids, weight = small(4, 128), torch.tensor([[0, 1], [1, 0]] * 2, dtype=torch.int32), torch.rand(4, 2)
    w1, w2 = small(2, 256, 128, dtype=FP8), small(2, 128, 128, dtype=FP8)
    schemes = {
        "per_Tensor": ((2,), (2,)),
        "per_Token": ((2, 256, 1), (2, 128, 1)),
        "per_1x128": ((2, 2, 1), (2, 1, 1)),
    }
    for name, shapes in schemes.items():
        s1, s2 = (powers(*shape) / 16 for shape in shapes)
        expected = kp.fused_moe(
            x, w1, w2, weight, ids, w1_scale=s1, w2_scale=s2, activation="gelu", weight_first=True
        )
        options = (
            None,
            aiter.ActivationType.Gelu,
            aiter.QuantType[name],
            True,
            s1.view(2, -1),
            s2.view(2, -1),
        )
        result = aiter.fused_moe(x, aiter.shuffle_weight(w1), aiter.shuffle_weight(w2), weight, ids, *options)
        assert torch.equal(result, expected)
    with pytest.raises(NotImplementedError, match="quant_type"):
        aiter.fused_moe(x, w1, w2, weight, ids, quant_type=aiter.QuantType.per_1x32)


def test_rope_fills_its_outputs():
    q, k, weights, table = small(2, 3, 4, 64), small(2, 3, 2, 64), (small(64), small(64)), torch.randn(3, 64)
    outputs = torch.empty_like(q), torch.empty_like(k)
    aiter.fused_qk_norm_rope_1way(q.flatten(2), k, *weights, table, 2, 3, 4, 2, 64, True, 0.5, *outputs)
    torch.testing.assert_close(outputs, kp.qk_norm_rope(q, k, *weights, table, interleaved=True, eps=0.5))
    streams = (q, k, q[:, :1], k[:, :1], *weights, *weights[::-1], table.bfloat16(), table[2:].bfloat16())
    outputs = q.new_empty(2, 4, 4, 64), q.new_empty(2, 4, 2, 64)
    aiter.fused_qk_norm_rope_2way(*streams, 2, 3, 1, 4, 2, 64, False, 0.5, *outputs)
    torch.testing.assert_close(outputs, kp.qk_norm_rope_2way(*streams, eps=0.5))


def test_reduce_fills_the_rows_of_its_map():
    partial, lse, out, out_lse = (
        torch.randn(2, 1, 4, 8),
        torch.randn(2, 1, 4, 1),
        torch.zeros(3, 4, 8),
        torch.zeros(3, 4),
    )
    maps = (torch.tensor(each, dtype=torch.int32) for each in ([0, 2], [[1, 2]], [0, 1]))
    aiter.mla_reduce_v1(partial, lse, *maps, 1, 0, out, out_lse)
    torch.testing.assert_close(out[1], (lse.softmax(0) * partial).sum(0)[0])
    torch.testing.assert_close(out_lse[1], lse.logsumexp(0).flatten())
    assert not out[::2].any()
