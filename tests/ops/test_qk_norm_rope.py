import random

import pytest
import torch
import torch.nn.functional as F

import kernelpool as kp


def draw(place, *shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(place, dtype)


def table(place, rows, width, dtype=torch.float32):
    angles = torch.rand(rows, width // 2) * 100
    return torch.cat([angles.cos(), angles.sin()], 1).to(place, dtype)


def by_contract(x, weight, angles, interleaved, *, rounds_norm=True, eps=1e-6):
    """In fp64, rounded where the contract says, and with the rotation as a swap of each pair."""
    dtype, size, width = x.dtype, x.shape[-1], angles.shape[-1]
    unit = F.rms_norm(x.cpu().double(), [size], eps=eps)
    value = ((unit.to(dtype) if rounds_norm else unit).double() * weight.cpu()).to(dtype).double()
    column, angles = torch.arange(width), angles.cpu().double()[..., None, :]
    partner = column ^ 1 if interleaved else (column + width // 2) % width
    pair = column // 2 if interleaved else column % (width // 2)
    swapped = value[..., partner] * torch.where(column < partner, -1, 1)
    value[..., :width] = value[..., :width] * angles[..., pair] + swapped * angles[..., pair + width // 2]
    return value.to(dtype)


def assert_follows(found, wanted):
    """Another order of roundings changes a quarter of the elements; fp32 arithmetic tips only a few."""
    found, eps = found.cpu(), torch.finfo(wanted.dtype).eps
    torch.testing.assert_close(found, wanted, rtol=eps, atol=2 * eps * wanted.abs().max().item())
    assert (found != wanted).sum() <= 2 + found.numel() // 200


def check(q, k, cos_sin, positions=None, *, interleaved=False, **outputs):
    weights = [draw(q.device, q.shape[-1], dtype=q.dtype) for _ in "qk"]
    angles = cos_sin[: q.shape[1]] if positions is None else cos_sin[positions]
    wanted = [by_contract(x, w, angles, interleaved) for x, w in zip((q, k), weights, strict=True)]
    found = kp.qk_norm_rope(q, k, *weights, cos_sin, positions, interleaved=interleaved, **outputs)
    for pair in zip(found, wanted, strict=True):
        assert_follows(*pair)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("size", "width", "dtype"),
    [
        (128, 128, torch.bfloat16),
        (64, 64, torch.float16),
        (256, 64, torch.bfloat16),
        (96, 96, torch.bfloat16),
        (2, 2, torch.bfloat16),
        (134, 70, torch.bfloat16),
        (1100, 1100, torch.float16),
    ],
)
def test_slices_of_one_projection(place, size, width, dtype, interleaved):
    q, k, _ = draw(place, 2, 7, 3 + 2 + 2, size, dtype=dtype).split([3, 2, 2], 2)
    check(q, k, table(place, 7, width), interleaved=interleaved)


def test_random_sizes_and_layouts(place):
    choose = random.Random(0)
    for _ in range(8):
        b, t, size = choose.randint(1, 3), choose.randint(1, 20), choose.choice([128, 6, 50])
        q = draw(place, choose.randint(1, 5), t, b, size).permute(2, 1, 0, 3)
        k = draw(place, b, t, choose.randint(1, 5), size + 1)[..., 1:] if choose.random() < 0.3 else q * 2
        check(q, k, table(place, t + choose.randint(0, 2), size))


def test_strided_last_dimensions(place):
    out_q = torch.empty(1, 3, 128, 2, dtype=torch.bfloat16, device=place).mT
    check(
        draw(place, 1, 3, 2, 256)[..., ::2], draw(place, 1, 3, 128, 2).mT, table(place, 3, 128), out_q=out_q
    )


def test_in_place_leaves_v_alone(place):
    qkv = draw(place, 1, 5, 6, 128)
    q, k, v = qkv.split([4, 1, 1], 2)
    before = v.clone()
    check(q, k, table(place, 5, 128), out_q=q, out_k=k)
    assert torch.equal(v, before)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((5,), torch.int32), ((2, 5), torch.int64), ((1, 5), torch.int64)]
)
def test_positions(place, shape, dtype):
    positions = torch.randint(0, 3, shape).to(place, dtype)
    check(draw(place, 2, 5, 3, 128), draw(place, 2, 5, 1, 128), table(place, 3, 128), positions)


@pytest.mark.parametrize("size", [128, 6])
def test_a_position_outside_the_table_is_not_rotated(place, size):
    q, weight = draw(place, 1, 4, 2, size), draw(place, size)
    surrounded = torch.full((9, size), torch.nan, device=place)
    positions = torch.tensor([-1, 3, 1 << 32, -(1 << 62)], device=place)
    found, _ = kp.qk_norm_rope(q, q, weight, weight, surrounded[3:6].fill_(0.5), positions)
    assert_follows(found, by_contract(q, weight, (torch.arange(size) < size // 2)[None], False))


@pytest.mark.parametrize(("b", "t", "hk"), [(0, 2, 1), (2, 0, 1), (1, 2, 0)])
def test_empty(place, b, t, hk):
    q, k, weight, cos_sin = (
        draw(place, b, t, 2, 8),
        draw(place, b, t, hk, 8),
        draw(place, 8),
        table(place, t, 8),
    )
    found = kp.qk_norm_rope(q, k, weight, weight, cos_sin)
    assert found[1].shape == k.shape
    torch.testing.assert_close(found[0].cpu(), by_contract(q, weight, cos_sin, False))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("q", lambda q: q[0]),
        ("q", lambda q: q[..., :7]),
        ("k", lambda k: k[:, :1]),
        ("k", lambda k: k.half()),
        ("q_weight", lambda weight: weight[:4]),
        ("cos_sin", lambda cos_sin: cos_sin[:2]),
        ("cos_sin", lambda cos_sin: cos_sin.repeat(1, 2)),
        ("cos_sin", lambda cos_sin: cos_sin.bfloat16()),
        ("positions", lambda _: torch.zeros(3)),
        ("positions", lambda _: torch.zeros(4, dtype=torch.int64)),
        ("eps", lambda _: -1.0),
    ],
)
def test_bad_arguments_are_named(name, change):
    q, weight = draw("cpu", 1, 3, 2, 8), draw("cpu", 8)
    arguments = {"q": q, "k": q, "q_weight": weight, "k_weight": weight, "cos_sin": table("cpu", 3, 8)}
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        kp.qk_norm_rope(**arguments | {name: change(arguments.get(name))})


@pytest.mark.parametrize(
    ("t0", "t1", "size", "width", "interleaved", "table_dtype"),
    [
        (9, 4, 128, 128, False, torch.bfloat16),
        (1, 19, 64, 32, True, torch.float32),
        (3, 2, 10, 10, True, torch.bfloat16),
        (0, 3, 128, 128, False, torch.bfloat16),
    ],
)
def test_two_streams_are_joined(place, t0, t1, size, width, interleaved, table_dtype):
    q0, k0, q1, k1 = (x for t in (t0, t1) for x in draw(place, 2, t, 5, size).split([3, 2], 2))
    weights = [draw(place, size) for _ in range(4)]
    tables = [table(place, t, width, table_dtype) for t in (t0, t1)]
    found = kp.qk_norm_rope_2way(q0, k0, q1, k1, *weights, *tables, interleaved=interleaved)
    for output, inputs, own in zip(found, ((q0, q1), (k0, k1)), (weights[::2], weights[1::2]), strict=True):
        parts = [
            by_contract(*s, interleaved, rounds_norm=False) for s in zip(inputs, own, tables, strict=True)
        ]
        assert_follows(output, torch.cat(parts, 1))


@pytest.mark.gpu
def test_a_graph_replays_with_new_positions():
    q, weight, cos_sin = draw("cuda", 1, 32, 4, 128), draw("cuda", 128), table("cuda", 99, 128)
    positions, graph = torch.zeros(32, dtype=torch.int64, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        first, _ = kp.qk_norm_rope(q, q, weight, weight, cos_sin, positions)
        second, _ = kp.qk_norm_rope(first, q, weight, weight, cos_sin, positions)
    for _ in range(3):
        q.normal_()
        positions.random_(99)
        graph.replay()
        assert_follows(first, by_contract(q, weight, cos_sin[positions], False))
        assert_follows(second, by_contract(first, weight, cos_sin[positions], False))


@pytest.mark.gpu
def test_past_two_billion_elements():
    q = torch.zeros(1, (1 << 17) + 3, 128, 128, dtype=torch.bfloat16, device="cuda")
    q[:, -3:].normal_()
    weight, cos_sin = draw("cuda", 128), table("cuda", q.shape[1], 128)
    for found in kp.qk_norm_rope(q, q[:, :, :1], weight, weight, cos_sin):
        assert_follows(found[:, -3:], by_contract(q[:, -3:, : found.shape[2]], weight, cos_sin[-3:], False))
