"""Against vLLM's own layers and kernel choice, on the CPU, with its platform passed off as a Hopper GPU."""

import importlib
import subprocess
import sys
import tomllib
import types
from pathlib import Path

import pytest
import torch

from kernelpool import vllm_plugin
from kernelpool.dispatch.explain import intercept


def test_it_is_off_and_costs_nothing_unless_asked_for(monkeypatch):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (entry,) = project["entry-points"]["vllm.general_plugins"].values()
    monkeypatch.delenv(vllm_plugin.SWITCH, raising=False)
    script = f"import pkgutil, sys; pkgutil.resolve_name({entry!r})(); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


@pytest.fixture(scope="module")
def vllm():
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setenv("VLLM_NO_USAGE_STATS", "1")
        pytest.importorskip("vllm")
        from vllm import config, platforms
        from vllm.distributed import parallel_state
        from vllm.model_executor.layers import linear, vocab_parallel_embedding
        from vllm.model_executor.layers.quantization import fp8
        from vllm.platforms.interface import DeviceCapability

        settings = config.VllmConfig(
            device_config=config.DeviceConfig("cpu"),
            compilation_config=config.CompilationConfig(mode=0, custom_ops=["none"]),
        )
        settings.model_config = types.SimpleNamespace(dtype=torch.bfloat16)
        platform = platforms.current_platform
        patch.setattr(platform, "_enum", platforms.PlatformEnum.CUDA)
        patch.setattr(platform, "get_device_capability", lambda *_: DeviceCapability(9, 0))
        patch.setattr(parallel_state, "_TP", types.SimpleNamespace(rank_in_group=0, world_size=1))
        for probe in ("cutlass_block_fp8_supported", "is_deep_gemm_supported"):  # they call compiled code
            patch.setattr(fp8, probe, lambda: False)
        patch.setenv(vllm_plugin.SWITCH, "1")
        vllm_plugin.register()
        vllm_plugin.register()
        with config.set_current_vllm_config(settings):
            yield types.SimpleNamespace(
                linear=linear, Fp8Config=fp8.Fp8Config, embedding=vocab_parallel_embedding
            )


def filled(layer):
    torch.manual_seed(0)
    for parameter in layer.parameters():
        parameter.data.copy_(torch.randint(-2, 3, parameter.shape))
    return layer


def test_unquantised_layers(vllm):
    layer = filled(vllm.linear.QKVParallelLinear(64, 16, 4, 2, bias=True, params_dtype=torch.bfloat16))
    x = torch.randint(-2, 3, (2, 3, 64)).bfloat16()
    expected = torch.nn.functional.linear(x, layer.weight, layer.bias)
    assert intercept(layer, x)[0].name == "gemm"
    assert torch.equal(layer(x)[0], expected)
    assert torch.equal(
        torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")(x)[0], expected
    )


def test_the_logits(vllm):
    head, x = filled(vllm.embedding.ParallelLMHead(100, 32)), torch.ones(2, 32)
    assert intercept(head.quant_method.apply, head, x)[0].name == "gemm"
    assert torch.equal(head.quant_method.apply(head, x), x @ head.weight.T)


def test_block_scaled_layers(vllm):
    scheme = vllm.Fp8Config(is_checkpoint_fp8_serialized=True, weight_block_size=[128, 128])
    layer = filled(vllm.linear.RowParallelLinear(256, 384, bias=True, quant_config=scheme))
    scale = layer.weight_scale_inv.data.copy_(2.0 ** torch.randint(-2, 2, (3, 2)))
    weight = layer.weight.float() * scale.repeat_interleave(128, 0).repeat_interleave(128, 1)
    layer.quant_method.process_weights_after_loading(layer)
    x = torch.randint(-2, 3, (5, 256)).float()
    x[:, ::128] = 448  # so that quantising the activations loses nothing
    expected = x @ weight.T + layer.bias
    assert intercept(layer, x)[0].name == "blockscale"
    assert torch.equal(layer(x)[0], expected)
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x)[0], expected)


def test_batch_invariance_is_left_to_vllm(vllm, monkeypatch):
    layer = vllm.linear.ReplicatedLinear(8, 8)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    monkeypatch.setattr(vllm.linear, "linear_batch_invariant", lambda *_: "theirs")
    assert layer(torch.ones(1, 8))[0] == "theirs"


def test_graphs_compiled_without_the_plugin_are_not_reused(vllm):
    assert vllm_plugin.SWITCH in importlib.import_module("vllm.envs").compile_factors()
