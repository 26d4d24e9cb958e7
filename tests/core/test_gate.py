"""Each kind of bad kernel loses, however fast it is."""

import os
import signal
import time

import pytest
import torch

from kernelpool.manifest import CallableKernel
from kernelpool.ops.schemas.gemm import Gemm
from kernelpool.runtime import catalogue
from kernelpool.runtime.device import best_devices
from kernelpool.store import winners
from kernelpool.tuner import session
from kernelpool.tuner.entry import Rules
from kernelpool.tuner.race import decide
from kernelpool.tuner.racer import LocalRacer

PROBLEM = Gemm(m=24, n=40, k=64)


def bad_kernels():
    """Made inside a function, so that they reach the worker by value."""

    def right(x, w, *rest):
        return (x.double() @ w.double().T).to(x.dtype)

    def one_element(x, w, *rest):
        result = right(x, w)
        result[17, 23] += 1
        return result

    def half(x, w, bias, out, out_dtype):
        out = x.new_empty(len(x), len(w)) if out is None else out
        out[:12] = right(x, w)[:12]
        return out

    def past_the_end(x, w, bias, out, out_dtype):
        if out is not None:
            out.as_strided((out.numel() + 1,), (1,)).zero_()
        return right(x, w)

    def reads_past_x(x, w, *rest):
        return right(x, w) + 0 * x.as_strided((x.numel() + 1,), (1,))[-1]

    def changes_x(x, w, *rest):
        result = right(x, w)
        x[0, 0] += 1
        return result

    def adds_to_out(x, w, bias, out, out_dtype):
        return right(x, w) if out is None else out.add_(right(x, w))

    def varies(x, w, *rest):
        exact = x.double() @ w.double().T
        return (exact * (1 + 1e-3 * torch.rand_like(exact))).to(x.dtype)

    def wrong_without_out(x, w, bias, out, out_dtype):
        return right(x, w) * (2 if out is None else 1)

    def raises(*flat):
        raise RuntimeError("no such tile")

    def out_of_memory(*flat):
        raise torch.OutOfMemoryError

    return {
        one_element: ("wrong", "1 of 960 elements of out are wrong: out[17, 23]"),
        half: ("wrong", "480 of 960"),
        past_the_end: ("wrong", "wrote outside out"),
        reads_past_x: ("wrong", "is nan"),
        changes_x: ("wrong", "its input x"),
        adds_to_out: ("wrong", "is nan"),
        varies: ("wrong", "other bits"),
        wrong_without_out: ("wrong", "elements of out are wrong"),
        raises: ("failed", "no such tile"),
        out_of_memory: ("not measured", "out of memory"),
        (lambda *flat: os.kill(os.getpid(), signal.SIGSEGV)): ("failed", "crashed"),
        (lambda *flat: time.sleep(3600)): ("failed", "ran past the limit"),
        right: ("passed", ""),
    }


def enter(name, function, **described):
    catalogue.enter(
        CallableKernel(name=f"gemm.{name}", op="gemm", function=function, origin="test", **described)
    )


def tune(rules=None, problem=PROBLEM):
    racer = LocalRacer(best_devices()[0], time_limit=10)
    try:
        (result,) = session.tune([problem], [racer], rules or Rules(only=["vendor", "mine"]))
    finally:
        racer.close()
    return result


def test_each_bad_kernel_is_disqualified_alone():
    kernels = bad_kernels()
    for index, function in enumerate(kernels):
        enter(f"mine:n={index}", function)
    result = tune()
    for index, (function, (verdict, detail)) in enumerate(kernels.items()):
        trial = result.trials[f"gemm.mine:n={index}"]
        assert trial.verdict == verdict and detail in trial.detail, (function, trial)
        assert (trial.us is None) == (verdict != "passed")
    assert result.trials[result.winner.kernel].verdict == "passed"
    assert winners.lookup(result.target, PROBLEM) == result.winner


def test_a_kernel_with_atomics_races_only_when_allowed():
    enter("mine", next(function for function in bad_kernels() if function.__name__ == "varies"), atomics=True)
    assert "gemm.mine" not in tune().trials
    assert tune(Rules(only=["mine"], atomics=True)).trials["gemm.mine"].verdict == "passed"


def test_a_challenger_must_win_by_the_margin_in_both_finals():
    assert decide([{"old": 100, "new": 96}, {"old": 100, "new": 97}], "old") == "new"
    assert decide([{"old": 100, "new": 80}, {"old": 100, "new": 98}], "old") == "old"
    assert decide([{"a": 100, "b": 99}, {"a": 100, "b": 99}], "an incumbent that failed") == "b"


def test_a_copy_of_the_incumbent_never_displaces_it():
    draws = torch.rand(1000, 2, 2, generator=torch.Generator().manual_seed(0)) * 0.028 + 0.986
    for noise in draws.tolist():
        assert decide([{"copy": copy, "old": old} for copy, old in noise], "old") == "old"


@pytest.mark.gpu
def test_a_real_copy_does_not_displace_the_incumbent_on_a_gpu():
    problem = Gemm(m=8, n=4096, k=4096)
    first = tune(Rules(only=[]), problem)
    incumbent = catalogue.find(first.winner.kernel)
    catalogue.enter(type(incumbent)(**{**vars(incumbent), "name": "gemm.mine", "origin": "test"}))
    second = tune(Rules(only=["mine"]), problem)
    assert second.trials["gemm.mine"].verdict == "passed"
    assert second.winner.kernel == incumbent.name


@pytest.mark.gpu
def test_a_device_fault_disqualifies_only_its_kernel():
    enter("mine", lambda x, w, *rest: x[torch.full((24,), 1 << 30, device=x.device)][:, :40])
    result = tune()
    assert result.trials["gemm.mine"].verdict == "failed"
    assert result.status == "tuned"
