"""Each op's examples and bounds: the gate refuses small faults, and admits every rounding that is allowed."""

import functools

import pytest
import torch

from kernelpool.dispatch import dispatcher
from kernelpool.kernels.fused_moe import eager
from kernelpool.manifest import CallableKernel
from kernelpool.ops.checks import step_at
from kernelpool.problem import parse_problem
from kernelpool.runtime.device import device_at
from kernelpool.runtime.op import as_outputs, op_named
from kernelpool.tuner.gate import Gate, WrongResult

MOE = "moe t=24 d=1024 i=256 e=4 top=3"
MOE_SCHEMES = [
    "q=bf16",
    "q=fp16 act=gelu gated=0 weight_first=1 bias=1",
    "q=fp8",
    "q=fp8 scale=block act=swiglu interleaved=1 bias=1",
    "q=fp8fnuz scale=tensor static=1 dtype=fp16",
    "q=int8 act=gelu bias=1 weight_first=1",
    "q=int8 gated=0 bias=1 transposed=1",
    "q=mxfp4 act=swiglu interleaved=1 bias=1",
    "q=mxfp4 a=fp8",
    "q=mxfp4 a=fp4 act=swiglu",
]
MOES = [f"{MOE} {scheme}" for scheme in MOE_SCHEMES]
ROPE, ROPE_2WAY = "rope b=1 t=9 hq=4 hk=2 d=128", "rope_2way b=1 t=9 t1=5 hq=4 hk=2 d=128"
REDUCE = "reduce b=5 s=32 h=4 d=128"
GEMMS = [f"{op} m=24 n=256 k=4096" for op in ("a8w8", "blockscale", "a16w4", "a4w4")]


@functools.cache
def gate_for(problem):
    return Gate(parse_problem(*problem.split(maxsplit=1)), device_at(torch.device("cpu")), seed=0)


def check(problem, before=lambda given: None, after=lambda out: None):
    """Gates the op itself. `before` changes copies of its arguments, by name, and `after` its output."""
    op = op_named(problem.split()[0])

    def kernel(*flat):
        copies = (value.clone() if torch.is_tensor(value) else value for value in flat)
        given = dict(zip((*op.tensors, *op.options), copies, strict=True))
        before(given)
        outputs = as_outputs(
            dispatcher(op)(*(tuple(map(given.get, part)) for part in (op.tensors, op.options)))
        )
        after(outputs[0])
        return outputs

    gate_for(problem).check(CallableKernel(function=kernel))


def assert_refused(problem, **fault):
    with pytest.raises(WrongResult, match=r"elements of .* are wrong"):
        check(problem, **fault)


@pytest.mark.parametrize("problem", [*MOES, *GEMMS, ROPE, ROPE_2WAY, REDUCE])
def test_one_typical_element_that_is_3_percent_off(problem):
    def nudge(out):
        sizes = out.flatten().abs()
        out.view(-1)[sizes.argsort()[-int(sizes.count_nonzero()) // 3]] *= 1.03

    check(problem)
    assert_refused(problem, after=nudge)


@pytest.mark.parametrize("weights", ["w1", "w2"])
@pytest.mark.parametrize("problem", MOES)
def test_a_step_along_k_that_one_tile_of_one_expert_loses(problem, weights):
    assert_refused(problem, before=lambda given: given[weights][1, 32:48, 64:80].zero_())


@pytest.mark.parametrize("problem", GEMMS)
def test_a_step_along_k_that_one_tile_of_a_gemm_loses(problem):
    assert_refused(problem, before=lambda given: given["w"][32:96, 64:96].zero_())


@pytest.mark.parametrize("problem", MOES)
def test_one_lost_pair(problem):
    assert_refused(problem, before=lambda given: given["topk_ids"][7, 2].fill_(-1))


@pytest.mark.parametrize("name", ["w1_scale", "w2_scale"])
@pytest.mark.parametrize(
    "problem", [problem for problem in MOES if "q=bf16" not in problem and "q=fp16" not in problem]
)
def test_one_scale_from_the_wrong_place(problem, name):
    def misplace(given):
        scales = given[name].view(-1)
        first = int((scales[1:] != scales[:-1]).nonzero()[0])
        scales[first + 1] = scales[first]

    assert_refused(problem, before=misplace)


@pytest.mark.parametrize("rounds", [False, True])
@pytest.mark.parametrize("problem", [problem for problem in MOES if " a=" not in problem])
def test_a_moe_may_round_every_intermediate_or_none(problem, rounds):
    def kernel(*flat):
        given = eager.Arguments._make(flat)
        wide, stored = given._replace(x=given.x.float()), given.x.dtype if rounds else torch.float32
        x, total = eager.as_multiplied(wide, given.x, given.a1_scale), torch.zeros(given.x.shape)
        for expert in range(len(given.w1)):
            tokens, slots = (given.topk_ids == expert).nonzero().T
            weight = given.topk_weight[tokens, slots, None]
            early, late = (weight, 1) if given.weight_first else (1, weight)
            w1, w2 = (eager.expert_weights(given, expert, x.dtype, is_first=first) for first in (True, False))
            bias1, bias2 = (0 if bias is None else bias[expert] for bias in (given.bias1, given.bias2))
            h = eager.activate(given, (x[tokens] @ w1.T * early + bias1).to(stored).float()).to(stored)
            y = eager.as_multiplied(wide, h, given.a2_scale) @ w2.T + bias2
            total[tokens] += y.to(stored).float() * late
        return total.to(given.x.dtype)

    gate_for(problem).check(CallableKernel(function=kernel))


@pytest.mark.parametrize("problem", [ROPE, ROPE_2WAY])
def test_a_norm_without_its_epsilon(problem):
    assert_refused(problem, before=lambda given: given.update(eps=0.0))


def test_a_merge_whose_exponentials_overflow():
    assert_refused(REDUCE, before=lambda given: given["partial_lse"].exp_().log_())


def test_a_scale_that_misses_the_last_value():
    def miss(given):
        x = given["x"].view(-1)
        x[-1:].clamp_(-x[:-1].abs().max(), x[:-1].abs().max())

    check("quantize m=37 k=1160 scheme=tensor")
    assert_refused("quantize m=37 k=1160 scheme=tensor", before=miss)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.bfloat16, torch.float16])
def test_steps_are_the_gaps_between_a_dtypes_numbers(dtype):
    codes = torch.arange(1 << 8 * dtype.itemsize - 1).to(torch.int8 if dtype.itemsize == 1 else torch.int16)
    numbers = codes.view(dtype).double()
    numbers = numbers[numbers.isfinite()]
    assert torch.equal(step_at(-numbers[:-1], dtype), numbers.diff())
