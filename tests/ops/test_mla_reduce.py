import math
import random

import pytest
import torch

import kernelpool as kp

UNTOUCHED = 7.0


def ints(place, values):
    return torch.tensor(values, dtype=torch.int32, device=place)


def make(place, counts, heads=2, size=64, queries=1, dtype=torch.float32):
    total = sum(counts)
    values = torch.randn(total * queries, heads, size).to(place, dtype)
    logs = (torch.randn(total * queries, heads) * 3).to(place)
    indptr = ints(place, [0, *counts]).cumsum(0).int()
    return values, logs, indptr, (torch.randperm(total) * queries).to(place, torch.int32)


def folded(values, logs, rows):
    """The splits merged two at a time, in fp64."""
    out = torch.zeros(values.shape[1:], dtype=torch.float64)
    lse = torch.full_like(out[:, 0], -math.inf)
    for value, log in zip(values[rows].cpu().double(), logs[rows].cpu().double(), strict=True):
        counts = (log > -math.inf)[:, None]
        out = torch.where(counts, out.lerp(value, torch.sigmoid(log - lse)[:, None]), out)
        lse = torch.logaddexp(lse, log)
    return out, lse


def assert_merged(found, inputs, queries=1, empty=(0.0, -math.inf)):
    values, logs, indptr, partial_map = inputs
    bounds, entries = indptr.tolist(), partial_map.tolist()
    wanted = [torch.full(x.shape, fill, dtype=torch.float64) for x, fill in zip(found, empty, strict=True)]
    for row in range(len(wanted[0])):
        tile, step = divmod(row, queries)
        if firsts := entries[bounds[tile] : bounds[tile + 1]]:
            wanted[0][row], wanted[1][row] = folded(values, logs, [first + step for first in firsts])
    for output, value in zip(found, wanted, strict=True):
        torch.testing.assert_close(output.cpu(), value.to(output.dtype))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_merged_partials_are_attention_over_all_keys(place):
    q, k, v = torch.randn(4, 1, 32), torch.randn(4, 50, 32), torch.randn(4, 50, 64)
    scores = (q @ k.mT / 32**0.5).split(11, -1)
    values = torch.stack(
        [(s.softmax(-1) @ part)[:, 0] for s, part in zip(scores, v.split(11, 1), strict=True)]
    )
    logs = torch.stack([s.logsumexp(-1)[:, 0] for s in scores])
    maps = ints(place, [0, 5]), ints(place, range(5))
    out, _ = kp.mla_reduce(values.to(place), logs.to(place), *maps, out_dtype=torch.float32)
    torch.testing.assert_close(out[0].cpu(), torch.nn.functional.scaled_dot_product_attention(q, k, v)[:, 0])


@pytest.mark.parametrize(
    "counts",
    [[0], [0, 0, 1], [3, 0, 9, 1], [1100], [1, 0, 1030, 2, 70, *[1] * 150]],
    ids=lambda c: str(c[:4]),
)
def test_ragged_counts(place, counts):
    inputs = make(place, counts)
    assert_merged(kp.mla_reduce(*inputs), inputs)


def test_random_sizes_and_types(place):
    choose = random.Random(0)
    for dtype, size, queries in ((torch.bfloat16, 512, 1), (torch.float16, 37, 3), (torch.float32, 528, 2)):
        inputs = make(place, [choose.randint(0, 12) for _ in range(5)], 3, size, queries, dtype)
        assert_merged(kp.mla_reduce(*inputs, max_seqlen_q=queries, out_dtype=dtype), inputs, queries)


def test_strided_tensors(place):
    values, logs, indptr, partial_map = make(place, [2, 3])
    inputs = values.mT.contiguous().mT, logs.T.contiguous().T, indptr, partial_map.repeat_interleave(2)[::2]
    out = torch.empty(2, 2, 128, dtype=torch.bfloat16, device=place)[..., 1::2]
    assert_merged(kp.mla_reduce(*inputs, out=out), inputs)


@pytest.mark.parametrize("keeps_lse", [False, True])
def test_thousands_of_empty_tiles_leave_given_outputs_alone(place, keeps_lse):
    counts = [0] * 3000
    counts[5], counts[1400], counts[-1] = 3, 90, 2
    inputs = make(place, counts, heads=4)
    out = torch.full((3000, 4, 64), UNTOUCHED, dtype=torch.bfloat16, device=place)
    lse_out = torch.full((3000, 4), UNTOUCHED, device=place) if keeps_lse else None
    found = kp.mla_reduce(*inputs, out=out, lse_out=lse_out)
    assert_merged(found, inputs, empty=(UNTOUCHED, UNTOUCHED if keeps_lse else -math.inf))


def test_splits_of_no_weight_add_nothing_and_a_single_one_is_copied(place):
    values, logs, indptr, _ = make(place, [3, 2, 1])
    values[[0, 2, 3, 4]], logs[[0, 2, 3, 4]] = math.nan, -math.inf
    logs[1], logs[5] = 1e30, -1e30
    out, lse = kp.mla_reduce(values, logs, indptr, ints(place, range(6)), out_dtype=torch.float32)
    assert torch.equal(out, torch.stack([values[1], torch.zeros_like(values[0]), values[5]]))
    assert torch.equal(lse, logs[[1, 3, 5]])


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e4m3fnuz])
def test_fp8_output_saturates_and_keeps_nan(place, dtype):
    values, *rest = make(place, [1])
    values[0, 0, :3] = torch.tensor([1e4, -1e4, math.nan])
    out, _ = kp.mla_reduce(values, *rest, out_dtype=dtype)
    wanted = values.cpu().clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)
    torch.testing.assert_close(out.cpu().float(), wanted.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("queries", [1, 3, 4])
def test_final_map_places_ranges_of_any_length(place, queries):
    values, logs, indptr, partial_map = make(place, [2, 0, 3], queries=3)
    out = torch.full((8, 2, 64), UNTOUCHED, dtype=torch.bfloat16, device=place)
    ranges = ints(place, [[5, 8], [3, 5], [0, 2]])
    _, lse = kp.mla_reduce(values, logs, indptr, partial_map, final_map=ranges, max_seqlen_q=queries, out=out)
    for row, firsts, step in [(5, slice(2), 0), (7, slice(2), 2), (1, slice(2, 5), 1)]:
        wanted = folded(values, logs, partial_map[firsts] + step)
        torch.testing.assert_close(out[row].cpu(), wanted[0].bfloat16())
        torch.testing.assert_close(lse[row].cpu(), wanted[1].float())
    assert (out[2:5] == UNTOUCHED).all()
    assert (lse[2:5] == -math.inf).all()


def test_map_entries_out_of_range_are_ignored(place):
    most, least = (1 << 31) - 1, -(1 << 31)
    values, logs = (x[2:4] for x in make(place, [6])[:2])
    arena = torch.full((7, 2, 64), UNTOUCHED, device=place)
    indptr, partial_map = (
        ints(place, [least, 5, 6, 7, most, 0]),
        ints(place, [-1, 2, most, least, 1, 0, 0, 0]),
    )
    ranges = ints(place, [[2, most], [least, most], [1, least], [most, most], [0, 1]])
    kp.mla_reduce(
        values, logs, indptr, partial_map, final_map=ranges, out=arena[2:6], out_dtype=torch.float32
    )
    assert torch.equal(arena[4:6], torch.stack([values[1], torch.zeros_like(values[1])]))
    assert (arena[[0, 1, 2, 3, 6]] == UNTOUCHED).all()
    out, _ = kp.mla_reduce(values, logs, indptr, partial_map, out_dtype=torch.float32)
    assert torch.equal(out, torch.stack([values[1], *[values[0]] * 3, torch.zeros_like(values[0])]))


def test_no_tiles(place):
    out, lse = kp.mla_reduce(*make(place, []))
    assert (out.shape, lse.shape) == ((0, 2, 64), (0, 2))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("partial_out", torch.zeros(3, 2)),
        ("partial_lse", torch.zeros(3, 3)),
        ("indptr", torch.tensor([0, 3])),
        ("partial_map", torch.zeros(3, 1, dtype=torch.int32)),
        ("final_map", torch.zeros(1, 2, dtype=torch.int32)),
        ("max_seqlen_q", 0),
        ("out_dtype", torch.int8),
    ],
)
def test_bad_arguments_are_named(name, value):
    arguments = dict(
        zip(("partial_out", "partial_lse", "indptr", "partial_map"), make("cpu", [3]), strict=True)
    )
    with pytest.raises((TypeError, ValueError), match=name):
        kp.mla_reduce(**arguments | {name: value})


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["eager", "ragged"])
def test_a_graph_replays_with_maps_that_the_kernel_before_writes(family):
    """The writer lets its successor start at once and then dawdles, so the early reads are all stale.

    The second merge may start while the writer still runs, too.
    """
    triton, tl = pytest.importorskip("triton"), pytest.importorskip("triton.language")
    if torch.version.hip or torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs dependent launch")

    @triton.jit
    def late_copy(source, target):
        tl.extra.cuda.gdc_launch_dependents()
        tl.inline_asm_elementwise("nanosleep.u32 50000; mov.b32 $0, 0;", "=r", [], tl.int32, False, 1)
        tl.store(target + tl.arange(0, 32), tl.load(source + tl.arange(0, 32)))

    values, logs, *maps = make("cuda", [4] * 5 + [6], heads=16, size=512)
    upcoming, current, graph = torch.cat(maps)[:32].clone(), torch.cat(maps), torch.cuda.CUDAGraph()
    inputs = values, logs, current[:7], current[7:32]
    late_copy[1,](upcoming, current)
    with kp.force(f"reduce.{family}"), torch.cuda.graph(graph):
        late_copy[1,](upcoming, current)
        first, second = kp.mla_reduce(*inputs), kp.mla_reduce(*inputs)
    for replay in range(6):
        if replay % 2 == 0:
            upcoming[:7] = torch.randint(0, 26, (7,)).sort().values
        upcoming[7:] = torch.randint(0, 26, (25,))
        graph.replay()
        assert_merged(first, inputs)
        assert_merged(second, inputs)
