"""Packed layouts, against AITER's offsets written out element by element."""

import io

import pytest
import torch

import kernelpool as kp


def aiter_weight(w):
    *_, rows, columns = w.shape
    n, k, v = torch.arange(rows)[:, None], torch.arange(columns), 16 // w.itemsize
    offsets = (n // 16 * 16 * columns + k // v * 16 * v + n % 16 * v + k % v).flatten().to(w.device)
    shuffled = w.flatten(-2).view(torch.uint8 if w.itemsize == 1 else w.dtype)[..., offsets.argsort()]
    return shuffled.view(w.dtype).reshape(w.shape)


def marked(w):
    shuffled = aiter_weight(w)
    shuffled.is_shuffled = True
    return shuffled


def aiter_scale(scale, filler=255):
    r, c = torch.arange(scale.shape[0])[:, None], torch.arange(scale.shape[1])
    padded = scale.new_full((-(-scale.shape[0] // 256) * 256, -(-scale.shape[1] // 8) * 8), filler)
    offsets = (
        r // 32 * 32 * padded.shape[1] + c // 8 * 256 + c % 4 * 64 + r % 16 * 4 + c // 4 % 2 * 2 + r // 16 % 2
    )
    padded.view(-1)[offsets.to(scale.device)] = scale
    return padded


def integers(*shape, place="cpu"):
    return torch.randint(-2, 3, shape, device=place).bfloat16()


def calls(place):
    """For each op that takes weights: a function of them, and the plain weights."""
    x, w, ones = integers(5, 256, place=place), integers(48, 256, place=place), torch.ones(5, 2, device=place)
    x8, w8 = (t.to(torch.float8_e4m3fn) for t in (x, w))
    (x4, x_scale), (w4, w_scale) = kp.quantize(x, "mxfp4"), kp.quantize(w, "mxfp4")
    ids = torch.tensor([[0, 1]] * 5, dtype=torch.int32, device=place)
    return {
        "gemm": (lambda w: kp.gemm(x, w), [w]),
        "batched": (lambda w: kp.gemm(x.view(1, 5, 256).expand(3, -1, -1), w), [w.view(3, 16, 256)]),
        "a8w8": (lambda w: kp.gemm_a8w8(x8, w, ones[0, :1], ones[0, :1]), [w8]),
        "blockscale": (lambda w: kp.gemm_a8w8_blockscale(x8, w, ones, ones[:1]), [w8]),
        "a16w4": (lambda w: kp.gemm_a16w4(x, w, w_scale), [w4]),
        "a4w4": (lambda w: kp.gemm_a4w4(x4, w, x_scale, w_scale), [w4]),
        "moe": (
            lambda w1, w2: kp.fused_moe(x, w1, w2, ones, ids),
            [integers(2, 64, 256, place=place), integers(2, 256, 32, place=place)],
        ),
    }


@pytest.mark.parametrize("op", ["gemm", "batched", "a8w8", "blockscale", "a16w4", "a4w4", "moe"])
def test_every_op_honours_shuffled_weights(place, op):
    run, weights = calls(place)[op]
    expected = run(*weights)
    assert torch.equal(run(*map(marked, weights)), expected)
    assert torch.equal(run(*map(kp.prepack, weights)), expected)
    assert torch.equal(
        run(*(kp.prepack(aiter_weight(w), layout="shuffled", already=True) for w in weights)), expected
    )
    assert torch.equal(run(*weights), expected)


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32])
def test_the_shuffle_is_aiters(dtype):
    w = torch.randint(-99, 99, (2, 48, 96)).to(dtype)
    assert torch.equal(kp.prepack(w, layout="shuffled").flatten(), aiter_weight(w).flatten())
    assert torch.equal(kp.prepack(marked(w), layout="plain"), w)


def test_shuffled_scales_are_aiters_and_their_filler_is_ignored(place):
    (x, x_scale), (w, w_scale) = (
        kp.quantize(torch.randn(rows, 352, device=place), "mxfp4") for rows in (37, 272)
    )
    assert torch.equal(
        kp.prepack(w, w_scale, scale_layout="shuffled")[1].flatten(), aiter_scale(w_scale, 0).flatten()
    )
    expected = kp.gemm_a4w4(x, w, x_scale, w_scale)
    w, w_scale = kp.prepack(marked(w), aiter_scale(w_scale), scale_layout="shuffled", already=True)
    x, x_scale = kp.prepack(x, aiter_scale(x_scale), scale_layout="shuffled", already=True)
    torch.testing.assert_close(kp.gemm_a4w4(x, w, x_scale, w_scale), expected)


@pytest.mark.parametrize("layout", ["paired", "shuffled"])
def test_a_layout_survives_moving_and_saving(layout):
    x, (w, scale) = integers(3, 64), kp.quantize(integers(32, 64), "mxfp4")
    module, file = torch.nn.Module(), io.BytesIO()
    packed = kp.prepack(w, scale, layout=layout, scale_layout="shuffled")
    module.w, module.scale = (torch.nn.Buffer(tensor.clone()) for tensor in packed)
    torch.save(module.to("cpu", torch.float16).state_dict(), file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert torch.equal(kp.gemm_a16w4(x, loaded["w"], loaded["scale"]), kp.gemm_a16w4(x, w, scale))
    assert all(map(torch.equal, kp.prepack(loaded["w"], loaded["scale"], layout="plain"), (w, scale)))


def test_a_shuffled_weight_keeps_its_meaning_when_cast_or_sliced():
    x, w = integers(3, 64), integers(48, 64)
    packed = kp.prepack(w, layout="shuffled")
    assert torch.equal(kp.gemm(x.float(), packed.float()), kp.gemm(x.float(), w.float()))
    assert torch.equal(kp.gemm(x[:, :32], packed[1:, :4]), kp.gemm(x[:, :32], w[16:, :32]))
    with pytest.raises(RuntimeError):
        torch.nn.functional.linear(x, packed)


def test_the_mark_is_honoured_under_compile():
    x, w = integers(3, 64), integers(32, 64)
    compiled = torch.compile(kp.gemm, fullgraph=True, backend="aot_eager")
    for weights in (w, marked(w), w):
        assert torch.equal(compiled(x, weights), kp.gemm(x, w))


def test_a_shuffled_weight_gets_its_gradient_shuffled():
    x, w, gradient = integers(3, 64), integers(32, 64), integers(3, 32)
    shuffled = marked(w).requires_grad_()
    kp.gemm(x, shuffled).backward(gradient)
    assert torch.equal(shuffled.grad, aiter_weight(gradient.T @ x))


def test_a_kernel_that_does_not_ask_for_a_layout_never_gets_it():
    x, w = integers(3, 64), marked(integers(32, 64))
    assert kp.explain(kp.gemm, x, w).kernel == "gemm.unpacked"
    with kp.force("vendor"), pytest.raises(ValueError, match="does not ask for w_layout"):
        kp.gemm(x, w)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"layout": "tiled"}, "layout must be"),
        ({"layout": "paired"}, "must be MXFP4"),
        ({"w": integers(24, 64), "layout": "shuffled"}, "16x8 tiles"),
        ({"w": integers(64, 32).T, "layout": "shuffled", "already": True}, "must be contiguous"),
        ({"layout": "paired", "already": True}, "cannot be declared"),
        ({"already": True}, "needs the layout"),
        ({"scale_layout": "shuffled"}, "with a scale"),
        (
            {"scale": torch.ones(512, 8).byte(), "scale_layout": "shuffled", "already": True},
            "shuffled scales",
        ),
    ],
)
def test_bad_arguments_are_named(arguments, named):
    with pytest.raises(ValueError, match=named):
        kp.prepack(**{"w": integers(32, 64), **arguments})
