import copy
import io

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import kernelpool as kp
from kernelpool.models.routes import ConvRoute, LinearRoute
from kernelpool.runtime.device import device_at
from kernelpool.runtime.settings import forget_plans
from kernelpool.store import winners


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def pooled(monkeypatch):
    """The shapes of the weights that reach an op."""
    shapes = []
    for route in (LinearRoute, ConvRoute):

        def spy(x, w, *rest, op=route.pool):
            result = op(x, w, *rest)
            shapes.append(tuple(w.shape))
            return result

        monkeypatch.setattr(route, "pool", staticmethod(spy))
    return shapes


def network():
    layers = [
        nn.Conv2d(3, 8, 3, stride=2, padding=1),
        nn.BatchNorm2d(8),
        nn.Conv2d(8, 8, (3, 5), padding="same", dilation=(2, 1), groups=4, bias=False),
        nn.Flatten(),
        nn.Linear(128, 16),
    ]
    return nn.Sequential(*layers).eval(), torch.randn(2, 3, 8, 8)


def test_layers_run_through_the_pool_until_undone(pooled):
    model, x = network()
    expected, state, attributes = model(x), model.state_dict(keep_vars=True), set(vars(model[0]))
    with kp.optimize(model) as report:
        torch.testing.assert_close(model(x), expected)
        assert pooled == [(8, 3, 3, 3), (8, 2, 3, 5), (16, 128)]
        assert list(report.routed) == ["0", "2", "4"]
        assert type(model[4]) is nn.Linear
        now = model.state_dict(keep_vars=True)
        assert list(now) == list(state)
        assert all(now[name] is state[name] for name in state)
    forget_plans()
    assert torch.equal(model(x), expected)
    assert (len(pooled), set(vars(model[0]))) == (3, attributes)


def test_where_the_vendor_wins_later_calls_go_straight_to_it(pooled):
    layer, x = nn.Linear(32, 8, dtype=torch.bfloat16), torch.randn(4, 32, dtype=torch.bfloat16)
    kp.optimize(layer)
    for _ in range(3):
        layer(x)
    assert len(pooled) == 1
    with kp.force("widened"):
        for _ in range(3):
            torch.testing.assert_close(layer(input=x), nn.Linear.forward(layer, x))
    assert len(pooled) == 4


@pytest.mark.parametrize("batch", [(), (2,)])
def test_warm_convolutions_follow_their_layers_options(monkeypatch, batch):
    monkeypatch.setattr("kernelpool.models.routes.is_served_by_vendor", lambda site: False)
    layer, x = nn.Conv2d(2, 4, 3, padding=1), torch.randn(*batch, 2, 7, 7)
    kp.optimize(layer)
    for layer.stride in ((1, 1), (1, 1), (2, 1), (2, 1), [1, 2]):
        torch.testing.assert_close(layer(x), nn.Conv2d.forward(layer, x))


def test_tied_weights_hooks_and_new_weights_are_honoured():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9, bias=False))
    model[1].weight = model[0].weight
    model[1].register_forward_pre_hook(lambda layer, inputs: inputs[0] * 2)
    model[1].register_forward_hook(lambda layer, inputs, output: output + 1)
    kp.optimize(model)
    table = model[0].weight.copy_(torch.randn(9, 4))
    torch.testing.assert_close(model(torch.arange(9)), 2 * table @ table.T + 1)
    model.double().load_state_dict(dict.fromkeys(model.state_dict(), torch.ones(9, 4).double()), assign=True)
    assert model(torch.arange(9)).unique().item() == 9


def test_layers_that_compute_something_else_are_left_and_named():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    class Standardised(nn.Conv2d):
        def _conv_forward(self, x, weight, bias):
            return super()._conv_forward(x, weight - weight.mean(), bias)

    class Tagged(nn.Linear):
        tag = 1

    wrapped = nn.Linear(2, 2)
    wrapped.forward = torch.relu
    mirrored = nn.Conv2d(1, 1, 3, padding=1, padding_mode="reflect")
    model = nn.ModuleList([Doubled(2, 2), Standardised(1, 1, 1), wrapped, mirrored, Tagged(2, 2)])
    report = kp.optimize(model)
    assert (list(report.skipped), list(report.routed)) == (["0", "1", "2", "3"], ["4"])
    assert "left 0: Doubled has its own forward" in repr(report)
    report.undo()
    assert wrapped.forward is torch.relu


@pytest.mark.parametrize(
    "change", [parametrizations.weight_norm, lambda layer: prune.l1_unstructured(layer, "weight", 0.5)]
)
def test_computed_weights_are_computed(change, pooled):
    layer, x = nn.Linear(6, 4), torch.randn(3, 6)
    change(layer)
    expected = layer(x)
    kp.optimize(layer)
    torch.testing.assert_close(layer(x), expected)
    assert pooled


@pytest.mark.parametrize(
    ("x", "dtype"),
    [
        (torch.ones(0, 6), torch.float32),
        (torch.ones(6), torch.float32),
        (torch.ones(2, 6, 3).mT, torch.float64),
        (torch.ones(2, 6), torch.complex64),
        (torch.eye(6).to_sparse(), torch.float32),
        (torch.eye(6).to_sparse_csr(), torch.float32),
    ],
)
def test_whatever_torch_takes_is_taken(x, dtype):
    layer, x = nn.Linear(6, 4, dtype=dtype), x.to(dtype)
    expected = layer(x)
    kp.optimize(layer)
    for _ in range(2):
        torch.testing.assert_close(layer(x), expected)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        layer(torch.ones(2, 5, dtype=dtype))


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_a_nested_tensor_may_follow_dense_ones(layout):
    layer, parts = nn.Linear(6, 4), [torch.ones(3, 6), torch.ones(2, 6)]
    kp.optimize(layer)
    with torch.no_grad():
        expected = [layer(part) for part in parts * 2][:2]
        found = layer(torch.nested.nested_tensor(parts, layout=layout)).unbind()
    torch.testing.assert_close(list(found), expected)


def test_meta_tensors_and_autocast_work():
    model, x = network()
    plain = copy.deepcopy(model)
    kp.optimize(model)
    with torch.autocast("cpu"):
        torch.testing.assert_close(model(x), plain(x))
    assert model.to("meta")(torch.ones(5, 3, 8, 8, device="meta")).shape == (5, 16)


def test_training_gets_torchs_gradients():
    model, x = network()
    plain = copy.deepcopy(model)
    kp.optimize(model)
    with torch.enable_grad():
        for each in (model, plain):
            each(x).square().sum().backward()
    assert all(
        torch.equal(a.grad, b.grad) for a, b in zip(model.parameters(), plain.parameters(), strict=True)
    )


def test_copies_use_their_own_weights():
    layer, x, saved = nn.Linear(4, 4, bias=False), torch.ones(4), io.BytesIO()
    kp.optimize(layer)
    torch.save(layer, saved)
    for other in (copy.deepcopy(layer), torch.load(io.BytesIO(saved.getvalue()), weights_only=False)):
        other.weight.zero_()
        assert not other(x).any()
    assert layer(x).any()


def test_a_compiled_model_calls_the_ops_in_one_graph():
    model, x = network()
    expected, graphs = model(x), []
    kp.optimize(model)
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    torch.testing.assert_close(compiled(x), expected)
    assert sum("kernelpool" in str(node.target) for node in graphs[0].graph.nodes) == 3


def test_examples_are_tuned_and_change_nothing_else():
    model, x = network()
    before = copy.deepcopy(model.train().state_dict())
    report = kp.optimize(model, x, (x,), {"input": x[:1]})
    assert len(report.kernels) == 6
    assert "gemm m=1 n=16 k=128 dtype=fp32 bias=1: gemm." in repr(report)
    target = device_at(x.device).target
    assert all(winners.lookup(target, problem).kernel == name for problem, name in report.kernels.items())
    assert all(module.training for module in model.modules())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_bad_example_leaves_the_model_as_it_was():
    model, x = network()
    with pytest.raises(RuntimeError):
        kp.optimize(model, x[:, :2])
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.gpu
def test_a_model_is_captured_on_its_first_call():
    model, x = network()
    model, x = (each.to("cuda", torch.float16, memory_format=torch.channels_last) for each in (model, x))
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        model(x)  # the vendor's libraries cannot set themselves up during a capture
    with kp.optimize(model), torch.cuda.graph(graph, stream=stream):
        output = model(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(output, model(x), rtol=4e-3, atol=4e-3)
