"""Routes vLLM's unquantised and block-scale fp8 linear layers through the pool. Written against vLLM 0.24.

vLLM calls `register` in each of its processes, so nothing is imported until it is asked for.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

SWITCH = "KERNELPOOL_VLLM"


def register() -> None:
    if os.environ.get(SWITCH, "").strip().lower() in ("1", "true", "yes", "on"):
        _install()


@functools.cache
def _install() -> None:
    from vllm import envs
    from vllm.model_executor.kernels.linear import _POSSIBLE_FP8_BLOCK_KERNELS
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod
    from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
    from vllm.platforms import PlatformEnum

    # This table keys vLLM's cache of compiled graphs, which would otherwise serve one traced without us.
    envs.environment_variables[SWITCH] = lambda: True
    for method in (UnquantizedLinearMethod, UnquantizedEmbeddingMethod):  # the second computes the logits
        method.apply = _through_pool(method.apply)
    # vLLM takes the first kernel that accepts a layer, and `register_linear_kernel` has no block-scale kind.
    kernel = _block_scaled_kernel()
    for platform in (PlatformEnum.CUDA, PlatformEnum.ROCM):
        _POSSIBLE_FP8_BLOCK_KERNELS[platform].insert(0, kernel)


def _through_pool(original: Callable[..., Any]) -> Callable[..., Any]:
    import torch
    from vllm import envs

    from kernelpool.ops.gemm import gemm

    @functools.wraps(original)
    def apply(self: Any, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
        # The weight is a tensor subclass that only knows how to load itself, and would take the slow path.
        weight = layer.weight.data
        is_plain = weight.ndim == 2 and weight.dtype == x.dtype and (bias is None or bias.dtype == x.dtype)
        # Our kernels differ from one M to another, so a token's bits would depend on its batch.
        if envs.VLLM_BATCH_INVARIANT or not is_plain or x.device.type not in ("cuda", "cpu"):
            return original(self, layer, x, bias)
        return gemm(x, weight, None if bias is None else bias.data)

    return apply


def _block_scaled_kernel() -> type:
    import torch
    from vllm import envs
    from vllm.model_executor.kernels.linear import Fp8BlockScaledMMLinearKernel

    from kernelpool.ops.gemm_a8w8_blockscale import gemm_a8w8_blockscale
    from kernelpool.ops.schemas.gemm_a8w8_blockscale import BLOCK

    class KernelpoolBlockScaledKernel(Fp8BlockScaledMMLinearKernel):
        """The base class quantises the activations, and adds the bias."""

        @classmethod
        def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
            if envs.VLLM_BATCH_INVARIANT:
                return False, "is not batch invariant"
            if not torch.version.hip and (compute_capability or 0) < 89:
                return False, "leaves GPUs with no fp8 unit to Marlin, which does not quantise activations"
            return True, None

        @classmethod
        def can_implement(cls, config: Any) -> tuple[bool, str | None]:
            groups = [
                tuple(key.scale.group_shape) for key in (config.activation_quant_key, config.weight_quant_key)
            ]
            if groups != [(1, BLOCK), (BLOCK, BLOCK)]:
                return False, f"takes 1x{BLOCK} activation groups and {BLOCK}x{BLOCK} weight blocks"
            return super().can_implement(config)

        def process_weights_after_loading(self, layer: Any) -> None:
            super().process_weights_after_loading(layer)
            for name in ("weight_scale_inv", "weight_scale"):
                if (scale := getattr(layer, name, None)) is not None:
                    scale.data = scale.data.float()  # some checkpoints hold e8m0

        def apply_block_scaled_mm(self, A: Any, B: Any, As: Any, Bs: Any) -> Any:
            return gemm_a8w8_blockscale(A, B, As, Bs, out_dtype=self.config.out_dtype)

    return KernelpoolBlockScaledKernel
