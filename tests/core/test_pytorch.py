"""Every op fits PyTorch: graphs, streams, threads and torch.compile."""

import functools
import threading

import pytest
import torch
import torch._dynamo.testing
from torch.fx.experimental.proxy_tensor import make_fx

import kernelpool as kp
from kernelpool.dispatch import cold, dispatcher
from kernelpool.problem import problem_types
from kernelpool.runtime import catalogue
from kernelpool.runtime.choose import why_not
from kernelpool.runtime.device import best_devices
from kernelpool.runtime.op import Data, as_outputs, op_named
from kernelpool.runtime.settings import Settings
from kernelpool.runtime.site import example_site
from kernelpool.tuner.gate import Gate, WrongResult, mismatch

OPS = sorted(problem_types())
PLACES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
# Sums through the workspace, so it uses both scratch and counters.
COUNTED = "gemm.skinny:bm=16:bn=32:bk=64:warps=4:stages=2:swap=1:split=6"


def assert_right(op, call, results):
    for name, result, expected in zip(op.outputs, as_outputs(results), op.reference(*call.flat), strict=True):
        assert mismatch(name, result, expected) is None


def integers(*shape, place="cuda"):
    return torch.randint(-2, 3, shape, device=place).bfloat16()


def product(x, w):
    return (x.double() @ w.double().T).to(x.dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("name", OPS)
def test_every_family_passes_the_gate(name):
    device, reached = best_devices()[0], set()
    for problem in op_named(name).samples:
        site, gate, tried = example_site(problem, device.target), Gate(problem, device), set()
        for kernel in catalogue.kernels_for(problem, device.target):
            if kernel.family not in tried and not why_not(kernel, site, Settings()):
                tried.add(kernel.family)
                try:
                    gate.check(kernel)
                except WrongResult as error:
                    pytest.fail(f"{kernel.name} on {problem}: {error}")
        reached |= tried
    assert reached >= {
        family for family in catalogue.families(name) if catalogue.runs_on(name, family, device.target)
    }


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", OPS)
def test_every_op_compiles_as_one_graph(name, place):
    op = op_named(name)
    call, dispatch = op.example(op.samples[0], Data(place)), dispatcher(op)
    torch.compiler.reset()
    assert_right(op, call, torch.compile(dispatch, fullgraph=True, backend="aot_eager")(*call))


@pytest.mark.gpu
@pytest.mark.parametrize("name", OPS)
def test_a_first_call_is_captured_and_replays_with_new_inputs(name):
    op, graph = op_named(name), torch.cuda.CUDAGraph()
    call = op.example(op.samples[0], Data("cuda"))
    torch.cuda.current_blas_handle()  # torch cannot create it during a capture
    with torch.cuda.graph(graph):
        results = dispatcher(op)(*call)
    for seed in (1, 2):
        fresh = op.example(op.samples[0], Data("cuda", seed=seed))
        for tensor, values in zip(call.tensors[: len(op.inputs)], fresh.tensors, strict=False):
            if tensor is not None:
                tensor.copy_(values)
        graph.replay()
        assert_right(op, call, results)


@pytest.mark.parametrize("place", PLACES)
def test_one_compiled_graph_serves_every_m(place):
    w, frames = (
        integers(40, 64, place=place),
        torch._dynamo.testing.CompileCounterWithBackend("inductor" if place == "cuda" else "aot_eager"),
    )
    compiled = torch.compile(lambda x: kp.gemm(x, w).relu(), fullgraph=True, dynamic=True, backend=frames)
    for m in (5, 2, 70, 300):
        x = integers(m, 64, place=place)
        assert torch.equal(compiled(x), product(x, w).relu())
    assert frames.frame_count == 1


@pytest.mark.gpu
def test_nothing_is_raced_during_capture():
    from kernelpool.store import winners

    x, graph = integers(8, 256), torch.cuda.CUDAGraph()
    with kp.tuning(), torch.cuda.graph(graph):
        y = kp.gemm(x, x)
    graph.replay()
    assert torch.equal(y, product(x, x)) and winners.everything() == []


@pytest.mark.gpu
def test_streams_and_graphs_run_at_once_without_sharing_workspace():
    w, xs = integers(256, 8192), integers(4, 9, 8192)
    streams, graphs, results = (
        [torch.cuda.Stream() for _ in xs],
        [torch.cuda.CUDAGraph() for _ in range(2)],
        [],
    )
    with kp.force(COUNTED):
        for graph, x in zip(
            graphs, xs, strict=False
        ):  # both are captured on the one stream that torch keeps for it
            with torch.cuda.graph(graph):
                results.append([kp.gemm(x, w) for _ in range(100)])
        larger = integers(400, 8192)
        assert torch.equal(kp.gemm(larger, w), product(larger, w))
        torch.cuda.synchronize()
        results += [[], []]
        for _ in range(5):
            for index, stream in enumerate(streams):
                with torch.cuda.stream(stream):
                    if index < 2:
                        graphs[index].replay()
                    else:
                        results[index] += [kp.gemm(xs[index], w) for _ in range(20)]
    torch.cuda.synchronize()
    for x, found in zip(xs, results, strict=True):
        assert (torch.stack(found) == product(x, w)).all()


@pytest.mark.gpu
def test_the_counters_of_dead_graphs_are_used_again():
    x, driver = integers(8, 1024), best_devices()[0].driver
    before = len(driver._blocks)
    with kp.force(COUNTED):
        for _ in range(30):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.stream(torch.cuda.Stream()):
                graph.capture_begin()
                y = kp.gemm(x, x)
                graph.capture_end()
            graph.replay()
            assert torch.equal(y, product(x, x))
    assert len(driver._blocks) < before + 20


@pytest.mark.gpu
def test_a_chain_of_dependent_launches_sees_each_result():
    shift = torch.eye(512, device="cuda").roll(1, 0).bfloat16()
    for m in (1, 8, 512):
        x = integers(m, 512)
        assert torch.equal(functools.reduce(kp.gemm, [shift] * 200, x), x.roll(200, 1))
    w = start = integers(512, 512)
    for _ in range(100):  # each result is the next call's weights
        w = kp.gemm(shift, w)
    assert torch.equal(w, start.roll((50, 50), (0, 1)))


@pytest.mark.parametrize("place", PLACES)
def test_threads_do_not_disturb_each_other(place):
    w, xs, results = integers(64, 512, place=place), integers(4, 8, 512, place=place), {}

    def work(index):
        results[index] = [kp.gemm(xs[index], w) for _ in range(200)]

    threads = [threading.Thread(target=work, args=(index,)) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for index, x in enumerate(xs):
        assert (torch.stack(results[index]) == product(x, w)).all()


def test_a_plan_serves_only_calls_like_the_one_it_was_made_for(monkeypatch):
    made, plan_for = [], cold.plan_for
    monkeypatch.setattr(cold, "plan_for", lambda *call: made.append(1) or plan_for(*call))
    x, w = (integers(8, 8, place="cpu") for _ in range(2))
    calls = [(x, w), (x, x), (x.T, w), (x.half(), w.half()), (x, torch.nn.Parameter(w, requires_grad=False))]
    for left, right in calls * 3:
        assert torch.equal(kp.gemm(left, right), product(left, right))
    assert len(made) == len(calls)
    with torch.autocast("cpu", torch.float16):
        assert kp.gemm(x, w).dtype == torch.float16
    assert kp.gemm(x, w.clone().requires_grad_()).requires_grad
    assert kp.gemm(x.to("meta"), w.to("meta")).is_meta
    assert torch.equal(kp.gemm(torch._neg_view(x), w), -product(x, w))
    assert torch.equal(torch.vmap(kp.gemm, (0, None))(x[None], w)[0], product(x, w))
    assert "kernelpool.gemm" in make_fx(lambda x, w: kp.gemm(x, w))(x, w).code
