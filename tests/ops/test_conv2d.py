import pytest
import torch
import torch.nn.functional as F

import kernelpool as kp
from kernelpool.ops.schemas.conv2d import Conv
from kernelpool.problem import ProblemError, parse_problem
from kernelpool.runtime.site import example_site
from kernelpool.target import Target

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
FORMATS = {"nchw": torch.contiguous_format, "nhwc": torch.channels_last}


def integers(*shape, place="cpu", dtype=torch.bfloat16, layout="nchw"):
    values = torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(sum(shape))).to(place, dtype)
    return values.to(memory_format=FORMATS[layout]) if len(shape) == 4 else values


def exact(x, w, bias=None, *options, **named):
    return F.conv2d(x.double(), w.double(), None if bias is None else bias.double(), *options, **named).to(
        x.dtype
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"padding": "valid", "stride": [2]},
        {"padding": "same", "dilation": (1, 2)},
        {"padding": (3, 0), "stride": (1, 3), "groups": 2},
        {"padding": 1, "groups": 8},
    ],
    ids=str,
)
def test_options_mean_what_they_do_in_torch(options, place):
    x = integers(2, 8, 7, 9, place=place, layout="nhwc")
    w = integers(16, 8 // options.get("groups", 1), 2, 3, place=place, layout="nhwc")
    bias = integers(16, place=place)
    assert torch.equal(kp.conv2d(x, w, bias, **options), exact(x, w, bias, **options))


@pytest.mark.parametrize("x_layout", FORMATS)
@pytest.mark.parametrize("w_layout", FORMATS)
@pytest.mark.parametrize(("groups", "taps"), [(1, 3), (1, 1), (8, 3)])
def test_the_output_has_the_memory_format_of_torch(x_layout, w_layout, groups, taps, place):
    x = integers(2, 8, 5, 6, place=place, layout=x_layout)
    w = integers(8, 8 // groups, taps, taps, place=place, layout=w_layout)
    found, expected = kp.conv2d(x, w, groups=groups), F.conv2d(x, w, groups=groups)
    assert torch.equal(found, expected) and found.stride() == expected.stride()


@pytest.mark.parametrize("groups", [1, 8])
@pytest.mark.parametrize(
    "view",
    [
        lambda whole: whole[1:, 8:16, 1:-1, 2:],
        lambda whole: whole[:, 3:11],
        lambda whole: whole[:, ::3, ::2],
        lambda whole: whole[:, :8].transpose(2, 3),
        lambda whole: whole[1, :8],
    ],
    ids=["cropped", "unaligned", "stepped", "transposed", "unbatched"],
)
def test_views_are_read_and_nothing_around_them(view, groups, place):
    x = view(torch.full_like(integers(3, 24, 9, 8, place=place, layout="nhwc"), torch.nan))
    x.copy_(integers(*x.shape, place=place))
    w, bias = integers(8, 8 // groups, 3, 3, place=place, layout="nhwc"), integers(16, place=place)[::2]
    assert torch.equal(kp.conv2d(x, w, bias, 1, 1, 1, groups), exact(x, w, bias, 1, 1, 1, groups))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_other_dtypes(dtype, place):
    x, w = integers(1, 4, 5, 5, place=place, dtype=dtype), integers(6, 4, 3, 3, place=place, dtype=dtype)
    torch.testing.assert_close(kp.conv2d(x, w), exact(x, w))


def test_an_empty_batch(place):
    assert kp.conv2d(integers(0, 4, 5, 5, place=place), integers(6, 4, 3, 3, place=place)).shape == (
        0,
        6,
        3,
        3,
    )


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "x must be a dense tensor"),
        ({"x": integers(4, 5)}, ValueError, r"x must be \[N, C, H, W\]"),
        ({"x": integers(1, 4, 5, 5, dtype=torch.int32)}, TypeError, "x must be"),
        ({"x": integers(1, 3, 5, 5)}, ValueError, "x has 3 channels"),
        ({"x": integers(1, 4, 2, 5)}, ValueError, "w reaches over 3 x 3"),
        ({"w": None}, TypeError, "w must be a tensor"),
        ({"w": integers(6, 4, 3)}, ValueError, "w must be"),
        ({"w": integers(6, 4, 3, 3, dtype=torch.float16)}, TypeError, "w must be torch.bfloat16"),
        ({"bias": integers(5)}, ValueError, "bias must have shape"),
        ({"stride": 0}, ValueError, "stride must be at least 1"),
        ({"stride": 1.0}, TypeError, "stride takes whole numbers"),
        ({"stride": 2, "padding": "same"}, ValueError, "stride must be 1"),
        ({"padding": "full"}, ValueError, "padding must be"),
        ({"padding": (1, -1)}, ValueError, "padding must be at least 0"),
        ({"dilation": (1, 1, 1)}, ValueError, "dilation must be one number or two"),
        ({"groups": 0}, ValueError, "groups must divide"),
        ({"groups": 4}, ValueError, "groups must divide"),
    ],
)
def test_a_bad_argument_is_named(change, error, message):
    with pytest.raises(error, match=message):
        kp.conv2d(**{"x": integers(1, 4, 5, 5), "w": integers(6, 4, 3, 3)} | change)


@pytest.mark.parametrize(
    "options", [{"stride": 2, "padding": (1, 2), "groups": 2}, {"padding": "same", "groups": 2}], ids=str
)
@pytest.mark.parametrize("has_bias", [False, True])
def test_gradients_agree_with_finite_differences(options, has_bias):
    shapes = [(1, 4, 4, 5), (2, 2, 2, 3), (2,)][: 2 + has_bias]
    inputs = [integers(*shape, dtype=torch.float64).requires_grad_() for shape in shapes]
    assert torch.autograd.gradcheck(lambda *tensors: kp.conv2d(*tensors, **options), inputs)


def test_autocast_and_its_gradients_match_torch(place):
    results = []
    for convolve in (kp.conv2d, F.conv2d):
        inputs = [
            integers(*shape, place=place, dtype=torch.float32).requires_grad_()
            for shape in [(2, 8, 5, 5), (8, 1, 3, 3), (8,)]
        ]
        with torch.autocast(place, torch.bfloat16):
            out = convolve(*inputs, padding=1, groups=8)
        results.append([out, *torch.autograd.grad(out.sum(), inputs)])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("layout", FORMATS)
def test_one_compiled_graph_serves_many_image_sizes(layout):
    w = integers(8, 2, 3, 3, layout=layout)
    compiled = torch.compile(
        lambda x: kp.conv2d(x, w, None, 2, 1, groups=4) + 1, fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for size, stance in ((7, "default"), (12, "fail_on_recompile")):
        x = integers(2, 8, size, size + 2, layout=layout)
        with torch.compiler.set_stance(stance):
            assert torch.equal(compiled(x), exact(x, w, None, 2, 1, groups=4) + 1)


@pytest.mark.parametrize(
    ("written", "kept"),
    [
        ("r=3 pad=1 w=9 rw=3 sw=1 padw=1 dw=1", "r=3"),
        ("r=3 same=1 d=2", "r=3 pad=2 d=2"),
        ("r=4 same=1", "r=4 same=1"),
        ("r=1 rw=7 pad=0", "r=1 rw=7 padw=0"),
        ("r=3 pad=0 padw=1 layout=nchw mixed=1", "r=3 pad=0 padw=1 layout=nchw mixed=1"),
        ("r=3 g=4 mixed=1 sliced=1", "r=3 g=4 sliced=1"),
    ],
)
def test_a_problem_has_one_spelling_which_its_call_gives_back(written, kept):
    problem = parse_problem("conv", f"n=2 c=4 h=9 k=4 {written}")
    assert problem.sizes == f"n=2 c=4 h=9 k=4 {kept}"
    assert example_site(problem, Target("sm_90", "H100", 132)).problem == problem


@pytest.mark.parametrize(
    "sizes", [{"g": 3}, {"pad": 0, "d": 5}, {"same": True, "s": 2}, {"pad": -2}], ids=str
)
def test_impossible_problems_are_refused(sizes):
    with pytest.raises(ProblemError):
        Conv(n=1, c=4, h=9, k=4, r=3, **sizes)
