import contextlib
import random

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import kernelpool as kp
from kernelpool.ops.schemas.gemm import Gemm
from kernelpool.runtime import catalogue
from kernelpool.runtime.device import best_devices
from kernelpool.runtime.site import example_site
from kernelpool.target import Target
from kernelpool.tuner.gate import Gate

FAMILIES = [family for family in catalogue.families("gemm") if family != "unpacked"]


def integers(*shape, place="cpu", dtype=torch.bfloat16):
    return torch.randint(-2, 3, shape, device=place).to(dtype)


def exact(x, w, bias=None, dtype=None):
    product = x.double() @ w.double().mT
    return (product if bias is None else product + bias).to(dtype or x.dtype)


def within_nan(values, layout):
    """The values as a view of a larger tensor that is NaN elsewhere."""
    if layout == "transposed":
        return within_nan(values.mT, "padded").mT
    before, step, after = {
        "packed": (0, 1, 0),
        "padded": (8, 1, 8),
        "offset": (1, 1, 2),
        "stepped": (0, 2, 0),
    }[layout]
    whole = values.new_full((*values.shape[:-1], before + step * values.shape[-1] + after), torch.nan)
    return whole[..., before : before + step * values.shape[-1] : step].copy_(values)


def awkward_calls(place, count):
    draw = random.Random(7)
    for _ in range(count):
        m, n, k = (
            draw.choice([1, 1, 3, 17, 67, 131]),
            draw.choice([1, 40, 101, 264]),
            draw.choice([1, 53, 72, 1096]),
        )
        dtype, batch = draw.choice([torch.bfloat16, torch.float16]), draw.choice([(), (), (3,)])
        layouts = draw.choices(["packed", "padded", "offset", "stepped", "transposed"], [6, 6, 1, 1, 1], k=3)
        x, w = (
            integers(*batch, m, k, place=place, dtype=dtype),
            integers(*batch, n, k, place=place, dtype=dtype),
        )
        bias = draw.choice([None, within_nan(integers(n, place=place, dtype=dtype), "stepped")])
        out = torch.zeros(*batch, m, n, device=place, dtype=draw.choice([dtype, dtype, torch.float32]))
        yield *map(within_nan, (x, w, out), layouts), bias


def check(x, w, out, bias):
    assert kp.gemm(x, w, bias, out_dtype=out.dtype, out=out) is out
    assert torch.equal(out, exact(x, w, bias, out.dtype))
    assert out._base.isnan().sum() == out._base.numel() - out.numel()


def test_awkward_shapes_and_layouts(place):
    for call in awkward_calls(
        place, 10 if "gfx" in str(kp.explain(kp.gemm, *integers(2, 1, 8)).target) else 40
    ):
        check(*call)


@pytest.mark.gpu
@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "widened"])
def test_each_family_forced_on_awkward_calls(family):
    served = 0
    with kp.force(f"gemm.{family}"):
        for call in awkward_calls("cuda", 40):
            try:
                check(*call)
                served += 1
            except ValueError as refusal:
                assert "is forced" in str(refusal)
    target = kp.explain(kp.gemm, *integers(2, 1, 8, place="cuda")).target
    assert served or not catalogue.runs_on("gemm", family, target)


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "m"), [("gemv", 1), ("skinny", 4), ("tiled", 4)])
def test_weights_past_two_to_the_31_elements(family, m):
    w = torch.zeros((1 << 19) + 64, 4096, device="cuda", dtype=torch.bfloat16)
    x, w[-100:] = integers(m, 4096, place="cuda"), integers(100, 4096, place="cuda")
    with kp.force(f"gemm.{family}"):
        y = kp.gemm(x, w)
    assert torch.equal(y[:, -100:], exact(x, w[-100:])) and not y[:, :-100].any()


@pytest.mark.parametrize("shape", [(8,), (0, 8), (2, 0, 8), (2, 3, 8), (2, 1, 3, 8)])
def test_leading_dimensions(shape, place):
    x, w, bias = (integers(*size, place=place) for size in (shape, (5, 8), (5,)))
    assert torch.equal(kp.gemm(x, w, bias), F.linear(x, w, bias))
    flipped = x.transpose(0, max(x.ndim - 2, 0))
    assert torch.equal(kp.gemm(flipped, w, bias), F.linear(flipped, w, bias))


def test_empty_k_gives_the_bias():
    bias = integers(5)
    assert torch.equal(kp.gemm(integers(3, 0), integers(5, 0), bias), bias.expand(3, 5))


def test_expanded_and_negated_inputs(place):
    x, w = integers(1, 64, place=place).expand(7, 64), integers(1, 64, place=place).expand(24, 64)
    assert torch.equal(kp.gemm(x, w), exact(x, w))
    assert torch.equal(kp.gemm(torch._neg_view(x), w), -exact(x, w))


def test_out_may_be_an_input(place):
    x, w = integers(70, 128, place=place), integers(128, 128, place=place)
    expected, version = exact(x, w), x._version
    assert torch.equal(kp.gemm(x, w, out=x), expected) and x._version > version


@pytest.mark.parametrize(
    ("change", "error", "named"),
    [
        ({"x": [1.0]}, TypeError, "x"),
        ({"x": integers(4, 8, dtype=torch.int8)}, TypeError, "x"),
        ({"x": integers(4, 8).to_sparse()}, TypeError, "x"),
        ({"x": integers(4, 9)}, ValueError, "x"),
        ({"w": None}, TypeError, "w"),
        ({"w": integers(5, 8).half()}, TypeError, "w"),
        ({"w": integers(8)}, ValueError, "w"),
        ({"w": integers(5, 8).to("meta")}, ValueError, "w"),
        ({"bias": integers(4)}, ValueError, "bias"),
        ({"out_dtype": torch.float16}, TypeError, "out_dtype"),
        ({"out": integers(5, 4)}, ValueError, "out"),
        ({"out": integers(4, 5).float()}, TypeError, "out"),
        ({"out": integers(1, 5).expand(4, 5)}, ValueError, "out"),
        ({"out": integers(20).as_strided((4, 5), (2, 1))}, ValueError, "out"),
    ],
)
def test_bad_arguments_are_named(change, error, named):
    with pytest.raises(error, match=rf"^{named}\b"):
        kp.gemm(**{"x": integers(4, 8), "w": integers(5, 8), **change})


@pytest.mark.parametrize("batch", [(), (2,)])
def test_gradients(batch):
    inputs = [
        torch.randn(size, dtype=torch.float64, requires_grad=True)
        for size in ((2, 3, 4), (*batch, 5, 4), (5,))
    ]
    assert torch.autograd.gradcheck(kp.gemm, inputs)


def test_a_gradient_is_never_dropped_in_silence():
    x, w = torch.randn(3, 4), torch.randn(5, 4, requires_grad=True)
    for mode, tracked in ((torch.no_grad(), False), (contextlib.nullcontext(), True)):
        with mode:
            assert kp.gemm(x, w).requires_grad == tracked
    with pytest.raises(ValueError, match="out= cannot be used"):
        kp.gemm(x, w, out=torch.empty(3, 5))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError):
        kp.gemm(forward_ad.make_dual(x, x), w.detach())


def test_autocast(place):
    x, w = integers(3, 8, place=place).float(), integers(8, 8, place=place).float()
    with torch.autocast(place, torch.bfloat16):
        found, expected = kp.gemm(x, w), F.linear(x, w)
    assert found.dtype == torch.bfloat16 and torch.equal(found, expected)


def test_the_torch_ops_are_registered_rightly():
    x, w = torch.randn(3, 4), torch.randn(5, 4)
    kp.gemm(x, w)
    torch.library.opcheck(torch.ops.kernelpool.gemm.default, (x, w, None, None))
    torch.library.opcheck(torch.ops.kernelpool.gemm_into.default, (x, w, None, torch.zeros(3, 5), None))
    torch.library.opcheck(torch.ops.kernelpool.gemm_with_grad.default, (x, w.requires_grad_(), None, None))


def test_force_and_explain():
    x = integers(4, 8)
    assert "not gemm.skinny: does not run on cpu" in str(kp.explain(kp.gemm, x, x))
    with kp.force("widened"):
        assert (kp.explain(kp.gemm, x, x).kernel, kp.explain(kp.gemm, x, x).reason) == (
            "gemm.widened",
            "forced",
        )
        with pytest.raises(ValueError, match="widened is forced, and cannot run"):
            kp.gemm(x.float(), x.float())
    with pytest.raises(ValueError, match="no op has"):
        kp.force("nonesuch")


UNALIGNED = [
    Gemm(m=37, n=5000, k=4096, sliced=True),
    Gemm(m=77, n=100, k=1000, bias=True),
    pytest.param(Gemm(m=1000, n=11008, k=2880, sliced=True), marks=pytest.mark.gpu),
]


def test_one_vendor_kernel_races_where_cublaslt_is_not_called():
    problem = Gemm(m=64, n=256, k=512, out="fp32", bias=True)
    assert len(list(catalogue.members("vendor", problem, Target("sm_90", "H100", 132)))) == 1


@pytest.mark.parametrize("problem", UNALIGNED, ids=str)
def test_cublas_is_asked_for_fp32_where_it_would_round_partial_sums(problem):
    (kernel,) = catalogue.members("vendor", problem, Target("sm_90", "H100", 132))
    assert kernel.name == "gemm.vendor:through_fp32=1"
    Gate(problem, best_devices()[0]).check(kernel)


@pytest.fixture
def without_torchs_blas(monkeypatch):
    """So that `vendor` fails unless it calls cuBLASLt itself."""
    if not torch.version.cuda:
        pytest.skip("this GPU has no cuBLASLt")
    for owner, name in ((F, "linear"), (torch, "bmm"), (torch, "mm"), (torch, "addmm")):
        monkeypatch.delattr(owner, name)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["packed", "padded", "transposed"])
@pytest.mark.parametrize(("batch", "m", "dtype"), [((), 1, torch.bfloat16), ((3,), 72, torch.float16)])
def test_cublaslt_follows_each_calls_own_tensors(layout, batch, m, dtype, without_torchs_blas):
    with kp.force("gemm.vendor"):
        for has_bias, out_dtype in [(True, dtype), (True, dtype), (False, torch.float32)]:
            x, w = (integers(*batch, rows, 4104, place="cuda", dtype=dtype) for rows in (m, 136))
            out = within_nan(x.new_zeros(*batch, m, 136, dtype=out_dtype), "padded")
            bias = integers(136, place="cuda", dtype=dtype) if has_bias else None
            check(within_nan(x, layout if m > 1 else "padded"), within_nan(w, layout), out, bias)


@pytest.mark.gpu
def test_cublaslt_may_first_be_called_in_a_capture(without_torchs_blas):
    x, w, graph = integers(24, 7176, place="cuda"), integers(264, 7176, place="cuda"), torch.cuda.CUDAGraph()
    with kp.force("gemm.vendor"), torch.cuda.graph(graph):
        y = kp.gemm(x, w)
    x.neg_()
    graph.replay()
    assert torch.equal(y, exact(x, w))


@pytest.mark.parametrize(
    "problem",
    [
        Gemm(m=64, n=64, k=64, dtype="fp32"),
        Gemm(m=64, n=64, k=64, bias=True, out="fp32"),
        Gemm(m=64, n=100, k=64),
        Gemm(m=60, n=64, k=64, transposed="x"),
        Gemm(m=64, n=64, k=64, sliced=True),
    ],
    ids=str,
)
def test_what_does_not_suit_cublaslt_is_left_to_torch(problem):
    assert (
        catalogue.find("gemm.vendor").bind(example_site(problem, Target("sm_90", "H100", 132)).facts) is None
    )


@pytest.mark.parametrize("m", [1, 9, 300])
def test_only_the_unaligned_operand_need_be_copied(m, place):
    if kp.explain(kp.gemm, *integers(2, 1, 8, place=place)).target.vendor == "cpu":
        pytest.skip("the CPU runs no binaries")
    x, w = within_nan(integers(m, 72, place=place), "offset"), integers(40, 72, place=place)
    with kp.force("realigned"):
        assert "copies=x:" in kp.explain(kp.gemm, x, w).kernel
        assert torch.equal(kp.gemm(x, w), exact(x, w))
