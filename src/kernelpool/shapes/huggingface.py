"""A decoder's `config.json`, laid out as inference servers run it: Q, K and V fused, gate and up fused."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from kernelpool.problem import Problem, ProblemError, dtype_name
from kernelpool.shapes.found import SCHEMES, Hints, ShapeList, Unsupported, make
from kernelpool.shapes.members import Members

MOST_LOGIT_ROWS = 1024  # logits are taken for one token of each sequence, however long the prompts are
_VOCABULARY_MULTIPLE = 64  # vLLM and SGLang pad the vocabulary to this before they split it

# The model types whose every linear layer is described here. Others are read as far as they resemble these.
_KNOWN_TYPES = (
    *("llama", "mistral", "mixtral", "phi3", "granite", "olmo2", "gemma", "gemma2", "gemma3_text"),
    *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen2_5_vl_text", "qwen3_vl_text", "qwen3_vl_moe_text"),
    *("glm4", "glm4_moe", "deepseek_v2", "deepseek_v3", "kimi_k2", "gpt_oss"),
)
_MOE_SCHEMES: dict[str, dict[str, Any]] = {
    "none": {},
    "int8": {"q": "int8"},
    "fp8": {"q": "fp8"},
    "fp8 per tensor": {"q": "fp8", "scale": "tensor"},
    "blockscale": {"q": "fp8", "scale": "block"},
    "a16w4": {"q": "mxfp4"},
    "a16w4 experts": {"q": "mxfp4"},
    "a4w4": {"q": "mxfp4", "a": "fp4"},
}


class _Linear(NamedTuple):
    n: int
    k: int
    bias: bool = False
    quantised: bool = True


def is_config(document: Mapping[str, Any]) -> bool:
    return any(name in document for name in ("model_type", "hidden_size", "text_config"))


def read_config(place: str, outer: Members, hints: Hints, found: ShapeList) -> None:
    config = outer
    if outer.has("text_config"):
        config = Members({**outer.values, **outer.object("text_config").values})
    kind = config.text("model_type", "llama")
    if not config.has("rms_norm_eps") and kind not in _KNOWN_TYPES:
        raise ProblemError(
            f"{kind} is not a Llama-like decoder; give kp.optimize the model and example inputs"
        )
    if kind not in _KNOWN_TYPES:
        found.skip(place, f"any layers that set {kind} apart from Llama, Qwen3 and DeepSeek-V3")
    if outer.has("vision_config"):
        found.skip(place, "the vision encoder")
    model = _Decoder(config, hints)
    layers = [*model.attention(), *model.feed_forward()]
    for tokens in hints.tokens:
        for layer in layers:
            found.read(place, model.gemm, layer, tokens)
        if model.experts:
            found.read(place, model.moe, tokens)
        found.read(place, model.gemm, model.logits(), min(tokens, MOST_LOGIT_ROWS))


class _Decoder:
    def __init__(self, config: Members, hints: Hints) -> None:
        self.config, self.tp = config, hints.tp
        self.kind = config.text("model_type", "llama")
        self.width = self.size("hidden_size")
        self.scheme = hints.quant or _stored_scheme(config)
        stored = dtype_name(config.text("dtype", config.text("torch_dtype", "bf16")))
        self.dtype = stored if stored == "fp16" else "bf16"  # no server runs an fp32 checkpoint as it is
        self.experts = max(config.whole(f"{n}_experts", 0) for n in ("num", "num_local", "n_routed"))
        self.activation = config.text("hidden_act", config.text("hidden_activation", "silu"))

    def size(self, name: str, default: int | None = None) -> int:
        if (size := self.config.whole(name, default)) == 0:
            raise ProblemError(f"{name} is 0")
        return size

    def share(self, name: str, size: int | None = None) -> int:
        """One tensor-parallel rank's part of a size."""
        size = size or self.size(name)
        if size % self.tp:
            raise ProblemError(f"--tp {self.tp} does not divide {name}, which is {size}")
        return size // self.tp

    def attention(self) -> Iterator[_Linear]:
        config, heads = self.config, self.share("num_attention_heads")
        if config.has("kv_lora_rank"):
            yield from self._latent_attention(heads)
            return
        head = self.size("head_dim", 256 if "gemma" in self.kind else self.width // (heads * self.tp))
        kv_heads = self.size("num_key_value_heads", heads * self.tp)
        # With fewer KV heads than ranks, each rank keeps a copy of one.
        kv_heads = 1 if self.tp % kv_heads == 0 else self.share("num_key_value_heads", kv_heads)
        bias = config.truth("attention_bias", self.kind.startswith(("qwen2", "glm4", "gpt_oss")))
        yield _Linear((heads + 2 * kv_heads) * head, self.width, bias)
        yield _Linear(self.width, heads * head, bias and not self.kind.startswith(("qwen2", "glm4")))

    def _latent_attention(self, heads: int) -> Iterator[_Linear]:
        plain, rotary, value = (self.size(f"{name}_head_dim") for name in ("qk_nope", "qk_rope", "v"))
        q_rank, kv_rank = self.config.whole("q_lora_rank", 0), self.size("kv_lora_rank")
        yield _Linear(q_rank + kv_rank + rotary, self.width)
        yield _Linear(heads * (plain + rotary), q_rank or self.width)
        yield _Linear(heads * (plain + value), kv_rank)
        yield _Linear(self.width, heads * value)

    def feed_forward(self) -> Iterator[_Linear]:
        config = self.config
        has_dense_layers = config.whole("first_k_dense_replace", 0) or config.values.get("mlp_only_layers")
        if not self.experts or has_dense_layers or config.whole("decoder_sparse_step", 1) > 1:
            yield from self._mlp(self.share("intermediate_size"))
        if not self.experts:
            return
        yield _Linear(self.experts, self.width, bias=self.kind == "gpt_oss", quantised=False)
        if shared := config.whole("n_shared_experts", 0):
            yield from self._mlp(shared * self.share("moe_intermediate_size"))
        if config.whole("shared_expert_intermediate_size", 0):
            yield from self._mlp(self.share("shared_expert_intermediate_size"))
            yield _Linear(1, self.width, quantised=False)

    def _mlp(self, inner: int) -> Iterator[_Linear]:
        bias = self.config.truth("mlp_bias")
        yield _Linear(inner if self.activation == "relu2" else 2 * inner, self.width, bias)
        yield _Linear(self.width, inner, bias)

    def logits(self) -> _Linear:
        padded = -(-self.size("vocab_size") // _VOCABULARY_MULTIPLE) * _VOCABULARY_MULTIPLE
        return _Linear(-(-padded // self.tp), self.width, quantised=False)

    def gemm(self, layer: _Linear, tokens: int) -> Problem:
        sizes = {"m": tokens, "n": layer.n, "k": layer.k}
        scheme = self.scheme if layer.quantised else "none"
        if scheme in ("none", "a16w4 experts"):
            return make("gemm", **sizes, dtype=self.dtype, bias=layer.bias)
        if scheme == "a16w4":
            return make(scheme, **sizes, dtype=self.dtype, bias=layer.bias)
        if scheme in ("blockscale", "a4w4"):
            return make(scheme, **sizes, out=self.dtype)
        per_tensor = "xw" if scheme == "fp8 per tensor" else ""
        q = _MOE_SCHEMES[scheme]["q"]
        return make("a8w8", **sizes, q=q, out=self.dtype, per_tensor=per_tensor, bias=layer.bias)

    def moe(self, tokens: int) -> Problem:
        inner = "moe_intermediate_size" if self.config.has("moe_intermediate_size") else "intermediate_size"
        is_gpt_oss = self.kind == "gpt_oss"
        if self.activation not in ("silu", "gelu"):
            raise Unsupported(f"MoE with the activation {self.activation}")
        scheme = {"q": self.dtype, **_MOE_SCHEMES[self.scheme]}
        # A rank's share is padded so that no group of MXFP4 values straddles two ranks.
        multiple = 32 if scheme["q"] == "mxfp4" else 1
        return make(
            "moe",
            t=tokens,
            d=self.width,
            i=-(-self.share(inner) // multiple) * multiple,
            e=self.experts,
            top=self.size("num_experts_per_tok"),
            **scheme,
            dtype=self.dtype,
            act="swiglu" if is_gpt_oss else self.activation,
            interleaved=is_gpt_oss,
            bias=is_gpt_oss,
        )


def _stored_scheme(config: Members) -> str:
    if not config.has("quantization_config"):
        return "none"
    stored = config.object("quantization_config")
    method = stored.text("quant_algo", stored.text("quant_method", "unnamed"))  # the first is ModelOpt's
    if method == "fp8" and not stored.has("weight_block_size"):
        return "fp8 per tensor"
    if method == "fp8" and stored.wholes("weight_block_size") == [128, 128]:
        return "blockscale"
    if method in ("fbgemm_fp8", "fp8_per_channel_per_token"):
        return "fp8"
    if method == "mxfp4":
        return "a16w4 experts"
    if method == "compressed-tensors":
        groups = stored.object("config_groups")
        schemes = {_compressed_scheme(groups.object(name)) for name in groups.values}
        if len(schemes) == 1 and (scheme := schemes.pop()):
            return scheme
    raise ProblemError(
        f"no op reads this {method} quantisation; to tune another, give --quant ({', '.join(SCHEMES)})"
    )


def _compressed_scheme(group: Members) -> str | None:
    weights = group.object("weights")
    if weights.whole("num_bits") != 8 or not group.has("input_activations"):
        return None
    strategy = weights.text("strategy", "tensor")
    if weights.text("type") == "int":
        return "int8" if strategy == "channel" else None
    if strategy == "block":
        return "blockscale" if weights.wholes("block_structure") == [128, 128] else None
    return {"channel": "fp8", "tensor": "fp8 per tensor"}.get(strategy)
