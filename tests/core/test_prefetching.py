import ctypes

import pytest
import torch

import kernelpool as kp
from kernelpool.build import build
from kernelpool.dispatch.prefetching import small_kernels_before
from kernelpool.kernels.common import cache_warming
from kernelpool.manifest.expression import evaluate
from kernelpool.runtime.settings import forget_plans


class Chain:
    """A capture of one node after another, each with so many blocks, or None for a copy."""

    def __init__(self, *blocks):
        self.blocks = blocks.__getitem__
        self.tail = lambda: self.parents(len(blocks))

    def parents(self, node):
        return [node - 1] if node else []


@pytest.mark.parametrize(
    ("blocks", "latest_gemm", "expected"),
    [
        ((), [], ([], 0)),
        ((1, 1), [], ([], 2)),
        ((1, 4096), [], ([1], 0)),
        ((1, 4096, 1, 32), [], ([1], 2)),
        ((1, None, 1), [], ([1], 1)),
        ((1, 20, 1), [1], ([1], 1)),
        ((20, 20), [1], ([1], 0)),
        ((1,) * 20, [], ([11], 8)),
    ],
)
def test_the_prefetch_starts_where_the_memory_falls_idle(blocks, latest_gemm, expected):
    assert small_kernels_before(Chain(*blocks), latest_gemm) == expected


@pytest.mark.parametrize("size", [2 << 20, 5_000_006, 100 << 20, 5 << 30])
def test_only_the_tensor_is_asked_for(size):
    (launch,) = build(cache_warming.MANIFEST, "sm_90").manifest.launches
    facts = {"address": 0, "size": size, "wanted": 20 << 20}
    _, pieces, pitch, length, *_ = (evaluate(arg.value, facts) for arg in launch.args)
    assert length % 16 == 0 and (pieces - 1) * pitch + length <= size
    assert 0.8 * min(size, 20 << 20) <= pieces * length <= 20 << 20


@pytest.mark.gpu
def test_a_graph_with_prefetches_follows_new_inputs_and_weights(monkeypatch):
    if torch.version.hip or torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs bulk prefetches")
    x, *weights = (torch.zeros(rows, 2048, device="cuda", dtype=torch.bfloat16) for rows in (4, 2048, 1024))

    def step(linear):
        return linear(linear(x + 1, weights[0]).sign().neg(), weights[1])

    def captured():
        graph, count = torch.cuda.CUDAGraph(keep_graph=True), ctypes.c_size_t()
        forget_plans()
        with torch.cuda.graph(graph):
            output = step(kp.gemm)
        handle = ctypes.c_void_p(graph.raw_cuda_graph())
        assert not ctypes.CDLL("libcuda.so.1").cuGraphGetNodes(handle, None, ctypes.byref(count))
        return graph, output, count.value

    graph, output, nodes = captured()
    for _ in range(3):
        for tensor in (x, *weights):
            tensor.random_(-1, 2)
        graph.replay()
        assert torch.equal(output, step(lambda x, w: (x.double() @ w.double().T).bfloat16()))
    monkeypatch.setenv("KERNELPOOL_NO_PREFETCH", "1")
    assert captured()[2] == nodes - 2
