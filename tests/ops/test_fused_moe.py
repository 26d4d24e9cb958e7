import contextlib
import random

import pytest
import torch

import kernelpool as kp
from kernelpool.kernels.fused_moe.eager import Arguments
from kernelpool.manifest.expression import evaluate
from kernelpool.ops.fused_moe import OP
from kernelpool.ops.schemas.fused_moe import Moe
from kernelpool.problem import ProblemError, parse_problem
from kernelpool.runtime import catalogue
from kernelpool.runtime.op import Data
from kernelpool.runtime.site import example_site
from kernelpool.target import Target
from kernelpool.tuner.gate import mismatch

H100 = Target("sm_90", "H100", 132)
SCHEMES = [
    "q=bf16",
    "q=fp16 act=swiglu interleaved=1 bias=1",
    "q=bf16 act=gelu gated=0 weight_first=1 bias=1",
    "q=fp8 mask=9",
    "q=fp8 scale=block",
    "q=fp8fnuz scale=tensor static=1 dtype=fp16",
    "q=int8 act=gelu bias=1 interleaved=1",
    "q=mxfp4 act=swiglu interleaved=1 bias=1",
    "q=mxfp4 dtype=fp16",
    "q=mxfp4 a=fp8",
    "q=mxfp4 a=fp4",
]


def on_gpu(*families):
    return [pytest.param(family, marks=pytest.mark.gpu) for family in families]


@pytest.fixture(params=["eager", "emulated few", "emulated tiled", *on_gpu("few", "tiled", "hopper")])
def run(request):
    """Takes CPU arguments through one family, and gives the output on the CPU."""
    *emulated, family = request.param.split()
    device = "cpu" if emulated or family == "eager" else "cuda"
    if emulated:
        pytest.importorskip("rocm")

    def through_family(given):
        forced = contextlib.nullcontext() if family == "eager" else kp.force(f"moe.{family}")
        with kp.emulate("gfx942") if emulated else contextlib.nullcontext(), forced:
            try:
                return call(moved(given, device)).cpu()
            except ValueError as error:
                if family == "hopper" and "is forced" in str(error):
                    pytest.skip(str(error))
                raise

    through_family.tokens, through_family.device = 2 if family == "few" else 45, device
    return through_family


def moved(given, device):
    return Arguments._make(value.to(device) if torch.is_tensor(value) else value for value in given)


def call(given):
    return kp.fused_moe(*given[:5], **dict(zip(given._fields[5:], given[5:], strict=True)))


def example(sizes, seed=0, exact=False):
    return Arguments._make(OP.example(parse_problem("moe", sizes), Data("cpu", exact=exact, seed=seed)).flat)


def assert_right(output, given):
    assert mismatch("out", output, OP.reference(*given)[0]) is None


def distance(output, expected):
    return float((output.double() - expected.double()).norm() / expected.double().norm())


@pytest.mark.parametrize("scheme", SCHEMES)
def test_schemes(run, scheme):
    given = example(f"t={run.tokens} d=384 i=256 e=5 top=3 {scheme}")
    output = run(given)
    assert_right(output, given)
    expected = call(given)
    # Hopper's coarse fp8 sums may move a row's largest activation by one step, and with it the rounding of
    # that whole row. One such token is held to the bound alone.
    spared = int(run.device == "cuda" and scheme.startswith("q=fp8 "))
    tokens = (output.double() - expected).norm(dim=1).argsort(descending=True)[spared:]
    # Far tighter than the bound on each element, which has to allow for any rounding to 8 bits.
    assert distance(output[tokens], expected[tokens]) < 0.008


@pytest.mark.parametrize("scheme", SCHEMES)
def test_schemes_where_no_rounding_matters(run, scheme):
    given = example(f"t={run.tokens} d=384 i=256 e=5 top=3 {scheme}", exact=True)
    assert mismatch("out", run(given), OP.exact_reference(*given)[0]) is None


@pytest.mark.parametrize(
    "sizes",
    [
        "d=37 i=21 top=1",
        "d=1 i=1 top=11 q=fp16",
        "d=200 i=136 top=2 transposed=1 interleaved=1",
        "d=144 i=176 top=2 q=fp8 scale=block interleaved=1",
        "d=64 i=48 top=2 q=int8 sliced=1",
        "d=96 i=160 top=2 q=mxfp4",
        "d=320 i=192 top=9",
        "d=336 i=208 top=2 q=fp8",
        "d=160 i=96 top=2 q=fp8 scale=block w1_layout=shuffled w2_layout=shuffled",
    ],
)
def test_ragged_sizes_and_layouts(run, sizes):
    given = example(f"t={run.tokens} e=11 {sizes}")
    assert_right(run(given), given)


@pytest.mark.parametrize("scheme", ["q=bf16", "q=fp8"])
@pytest.mark.parametrize("routing", ["one expert", "none", "out of range", "past 32 bits"])
def test_awkward_routing(run, scheme, routing):
    given = example(f"t={run.tokens} d=384 i=256 e=5 top=3 {scheme}")
    ids = given.topk_ids.long() if routing == "past 32 bits" else given.topk_ids.clone()
    if routing in ("one expert", "none"):
        ids[:] = 3 if routing == "one expert" else -1
    else:
        strays = [-1, 5, 2**31 - 1, -(2**31)] if routing == "out of range" else [2**32 + 1, -(2**32), -1, 5]
        ids.view(-1)[[0, 2, 3, 5]] = torch.tensor(strays, dtype=ids.dtype)
    unused = (ids < 0) | (ids >= 5)
    given = given._replace(topk_ids=ids, topk_weight=given.topk_weight.masked_fill(unused, torch.nan))
    output = run(given)
    assert_right(output, given)
    assert output.isfinite().all()


@pytest.mark.parametrize("scheme", ["q=bf16", "q=fp8", "q=int8 static=1", "q=mxfp4 a=fp8"])
def test_nan_stays_with_its_token(run, scheme):
    given = example(f"t={run.tokens} d=384 i=256 e=5 top=3 {scheme}")
    clean = run(given)
    given.x[0, 7] = torch.nan
    output = run(given)
    assert output[0].isnan().all()
    assert torch.equal(output[1:], clean[1:])


@pytest.mark.parametrize("dtype", [torch.bool, torch.int32, torch.int64])
def test_expert_parallel_ranks_sum_to_the_whole(run, dtype):
    whole = example(f"t={run.tokens} d=128 i=128 e=6 top=3")
    mine = torch.tensor([1, 0, 0, 1, 1, 0], dtype=torch.bool)
    ranks = (whole._replace(w1=whole.w1[m], w2=whole.w2[m], expert_mask=m.to(dtype)) for m in (mine, ~mine))
    assert distance(sum(run(rank).float() for rank in ranks), call(whole)) < 0.008


def test_a_mask_with_too_many_experts_reads_no_other_weights(run):
    given = example(f"t={run.tokens} d=128 i=128 e=3 top=3 mask=6")._replace(expert_mask=torch.ones(6).int())
    assert distance(run(given), call(given._replace(expert_mask=None))) < 0.008


def test_small_inputs_of_any_type_and_stride(run):
    given = example(f"t={run.tokens} d=384 i=256 e=5 top=3 q=fp16 act=swiglu interleaved=1 bias=1")
    for changes in (
        {"topk_weight": given.topk_weight.bfloat16(), "bias1": given.bias1.float(), "bias2": None},
        {
            "topk_weight": given.topk_weight.half().T.contiguous().T,
            "topk_ids": given.topk_ids.T.contiguous().T,
        },
    ):
        assert_right(run(given._replace(**changes)), given._replace(**changes))


def test_static_scales_saturate(run):
    given = example(f"t={run.tokens} d=384 i=256 e=5 top=3 q=int8 static=1")
    given = given._replace(a1_scale=torch.tensor(0.01), a2_scale=torch.tensor([0.002]))
    output = run(given)
    assert_right(output, given)
    assert distance(output, call(given._replace(a1_scale=None, a2_scale=None))) > 0.3


@pytest.mark.parametrize("seed", range(6))
def test_random_problems(run, seed):
    draw = random.Random(seed)
    e, t = draw.randint(4, 700 if seed == 0 else 12), draw.randint(1, 2 * run.tokens)
    d, i = (32 * draw.randint(1, 6) for _ in "di")
    given = example(
        f"t={t} d={d} i={i} e={e} top={draw.randint(1, 4)} {draw.choice(SCHEMES[:3] + SCHEMES[4:])}", seed
    )
    skewed = given._replace(topk_ids=given.topk_ids.square() // e)
    assert_right(run(skewed), skewed)


@pytest.mark.parametrize("scheme", ["q=bf16", "q=int8"])
@pytest.mark.parametrize("run", ["emulated tiled", *on_gpu("tiled", "hopper")], indirect=True)
def test_more_pairs_than_the_sort_sees_at_once(run, scheme):
    given = example(f"t=2100 d=128 i=128 e=3 top=4 {scheme}")
    given = given._replace(topk_ids=(given.topk_ids - torch.arange(2100)[:, None] % 3).int())
    assert_right(run(given), given)


def test_qwen3_experts(run):
    modeling = pytest.importorskip("transformers.models.qwen3_moe.modeling_qwen3_moe")
    given = example(f"t={run.tokens} d=384 i=256 e=5 top=3")
    module = modeling.Qwen3MoeExperts(
        modeling.Qwen3MoeConfig(hidden_size=384, moe_intermediate_size=256, num_experts=5)
    )
    module.load_state_dict({"gate_up_proj": given.w1, "down_proj": given.w2})
    expected = module(given.x.float(), given.topk_ids.long(), given.topk_weight).detach()
    assert distance(run(given), expected) < 0.005
    for scheme, dtype, limit in (
        ("row", torch.int8, 0.03),
        ("row", torch.float8_e4m3fn, 0.08),
        ("128x128", torch.float8_e4m3fn, 0.08),
        ("mxfp4", None, 0.25),
    ):
        (w1, w1_scale), (w2, w2_scale) = (kp.quantize(w, scheme, dtype) for w in (given.w1, given.w2))
        assert (
            distance(run(given._replace(w1=w1, w2=w2, w1_scale=w1_scale, w2_scale=w2_scale)), expected)
            < limit
        )


@pytest.mark.parametrize("is_transposed", [False, True])
def test_gpt_oss_experts(run, is_transposed):
    modeling = pytest.importorskip("transformers.models.gpt_oss.modeling_gpt_oss")
    sizes = "d=384 i=256 e=5 top=3 q=fp16 act=swiglu interleaved=1 bias=1"
    given = example(f"t={run.tokens} {sizes} transposed={int(is_transposed)}")
    given = given._replace(x=given.x * 5)  # into the clamps
    module = modeling.GptOssExperts(
        modeling.GptOssConfig(hidden_size=384, intermediate_size=256, num_local_experts=5)
    )
    weights = {"gate_up_proj": given.w1.mT, "down_proj": given.w2.mT}
    module.load_state_dict({**weights, "gate_up_proj_bias": given.bias1, "down_proj_bias": given.bias2})
    expected = module(given.x.float(), given.topk_ids.long(), given.topk_weight).detach()
    assert distance(run(given), expected) < 0.001


def test_early_routing_weights_come_before_the_bias_and_the_activation():
    given = example("t=4 d=16 i=8 e=1 top=1 gated=0 bias=1 weight_first=1 q=fp16")
    weight = torch.tensor([[0.3], [1.0], [-2.0], [0.0]])
    inner = given.x.float() @ given.w1[0].float().T * weight + given.bias1[0]
    expected = torch.nn.functional.silu(inner) @ given.w2[0].float().T + given.bias2[0]
    assert distance(call(given._replace(topk_weight=weight)), expected) < 0.001


def test_nothing_to_do(place):
    given = moved(example("t=3 d=64 i=32 e=4 top=2"), place)
    no_tokens = given._replace(x=given.x[:0], topk_ids=given.topk_ids[:0], topk_weight=given.topk_weight[:0])
    assert call(no_tokens).shape == (0, 64)
    no_slots = given._replace(topk_ids=given.topk_ids[:, :0], topk_weight=given.topk_weight[:, :0])
    for nothing in (no_slots, given._replace(w1=given.w1[:0], w2=given.w2[:0])):
        assert torch.equal(call(nothing), torch.zeros_like(given.x))


def test_strided_and_in_place_outputs(place):
    given = moved(example("t=9 d=64 i=32 e=4 top=2"), place)
    room = torch.full((9, 129), 7.0, dtype=torch.bfloat16, device=place)
    assert_right(call(given._replace(out=room[:, 1::2])), given)
    assert (room[:, ::2] == 7).all()
    x = given.x.clone()
    assert call(given._replace(x=x, out=x)) is x
    assert_right(x, given)


def test_compiles_with_a_dynamic_token_count():
    compiled = torch.compile(
        lambda *tensors: kp.fused_moe(*tensors, activation="gelu"),
        fullgraph=True,
        dynamic=True,
        backend="aot_eager",
    )
    for t in (3, 5):
        given = example(f"t={t} d=64 i=32 e=4 top=2 act=gelu")
        assert torch.equal(compiled(*given[:5]), call(given))


@pytest.mark.parametrize(
    ("scheme", "name", "change"),
    [
        ("", "x", lambda g: g.x.float()),
        ("", "x", lambda g: g.x[0]),
        ("", "w1", lambda g: g.w1[:, 1:]),
        ("", "w1", lambda g: g.w1.half()),
        ("", "w2", lambda g: g.w2[1:]),
        ("", "topk_ids", lambda g: g.topk_ids.float()),
        ("", "topk_ids", lambda g: g.topk_ids[1:]),
        ("", "topk_weight", lambda g: g.topk_weight[:, 1:]),
        ("", "activation", lambda g: "relu"),
        ("", "bias1", lambda g: g.w1[:, 1:, 0]),
        ("", "w1_scale", lambda g: torch.ones(4)),
        ("", "a1_scale", lambda g: torch.ones(1)),
        ("", "expert_mask", lambda g: torch.ones(4)),
        ("", "quantize_activations", lambda g: "fp8"),
        ("gated=0", "interleaved", lambda g: True),
        ("q=fp8", "w2_scale", lambda g: None),
        ("q=fp8", "w2_scale", lambda g: torch.ones(4)),
        ("q=int8", "w1_scale", lambda g: torch.ones(4, 1, 2)),
        ("q=int8 static=1", "a2_scale", lambda g: None),
        ("q=mxfp4", "w1_scale", lambda g: g.w1_scale[..., 1:]),
    ],
)
def test_a_bad_argument_is_named(scheme, name, change):
    given = example(f"t=3 d=256 i=32 e=4 top=2 {scheme}")
    with pytest.raises((TypeError, ValueError), match=name):
        call(given._replace(**{name: change(given)}))


@pytest.mark.parametrize(
    "scheme", ["scale=block", "q=int8 scale=block", "a=fp8", "static=1", "gated=0 act=swiglu"]
)
def test_problems_that_no_call_makes_are_refused(scheme):
    with pytest.raises(ProblemError):
        parse_problem("moe", f"t=1 d=64 i=64 e=4 top=2 {scheme}")


@pytest.mark.parametrize("scheme", SCHEMES)
def test_examples_bind_to_their_problem_and_names_find_their_kernel(scheme):
    problem = parse_problem("moe", f"t=2 d=384 i=256 e=5 top=3 {scheme}")
    assert example_site(problem, H100).problem == problem
    assert all(catalogue.find(kernel.name) == kernel for kernel in catalogue.kernels_for(problem, H100))


def test_workspace_follows_the_pairs_and_not_the_experts():
    problem = Moe(t=32, d=4096, i=1024, e=4096, top=8, q="fp8")
    facts = example_site(problem, H100).facts
    for kernel in catalogue.kernels_for(problem, H100):
        assert sum(evaluate(space.bytes, facts) for space in kernel.workspace) < 3 * 32 * 8 * (4096 + 1024)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "sizes", ["t=1 d=384 i=256", "t=45 d=384 i=256", "t=700 d=384 i=256 q=fp8", "t=700 d=384 i=256"]
)
def test_a_graph_replays_with_new_routing(sizes):
    given = moved(example(f"{sizes} e=16 top=3"), "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = call(given)
    for seed in range(1, 4):
        fresh = example(f"{sizes} e=16 top=3", seed)
        given.x.copy_(fresh.x)
        given.topk_ids.copy_(fresh.topk_ids // seed**2 - seed % 2)
        graph.replay()
        assert_right(output, given)


@pytest.mark.gpu
@pytest.mark.parametrize("routing", ["uniform", "one expert", "none"])
def test_banded_sums_give_the_same_bits(routing):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    problem = Moe(t=1001, d=2176, i=128, e=64, top=5, q="fp8")
    given = Arguments._make(OP.example(problem, Data("cuda")).flat)
    if routing != "uniform":
        given.topk_ids.fill_(7 if routing == "one expert" else -1)
    plain = next(catalogue.members("hopper", problem, H100)).name
    with kp.force(plain):
        expected = call(given)
    assert_right(expected, given)
    streams, outputs = [torch.cuda.Stream(), torch.cuda.Stream()], []
    torch.cuda.synchronize()
    for stream in streams * 20:
        with torch.cuda.stream(stream), kp.force(f"{plain.partition(':discard')[0]}:band=4:discard=1"):
            outputs.append(call(given))
    torch.cuda.synchronize()
    assert all(torch.equal(output, expected) for output in outputs)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["few", "tiled", "hopper"])
def test_weights_past_2_to_the_31_elements(family):
    small = moved(example("t=2 d=1024 i=1024 e=2 top=2 q=int8"), "cuda")
    names = ("w1", "w2", "w1_scale", "w2_scale")
    large = {name: getattr(small, name).new_zeros((1100, *getattr(small, name).shape[1:])) for name in names}
    for name, tensor in large.items():
        tensor[-2:] = getattr(small, name)
    if family == "hopper" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    with kp.force(f"moe.{family}"):
        assert_right(call(small._replace(**large, topk_ids=small.topk_ids + 1098)), small)
