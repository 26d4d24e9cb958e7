import copy
import json
import random

import pytest

from kernelpool.errors import KernelpoolError
from kernelpool.shapes import bundled, read_problems

LLAMA = {
    "model_type": "llama",
    "hidden_size": 512,
    "intermediate_size": 1280,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 1000,
}


def tensor(uid, dims, strides):
    return {"uid": uid, "dims": dims, "strides": strides, "data_type": "half"}


GRAPH = {
    "tensors": [
        tensor(0, [2, 8, 10, 12], [960, 1, 96, 8]),
        tensor(1, [16, 4, 3, 3], [36, 1, 12, 4]),
        tensor(2, [2, 3, 8], [24, 8, 1]),
        tensor(3, [1, 8, 16], [128, 1, 8]),
        tensor(4, [2, 3, 16], [48, 16, 1]),
    ],
    "nodes": [
        {
            "type": "ConvolutionFwdAttributes",
            "inputs": {"x_tensor_uid": 0, "w_tensor_uid": 1},
            "parameters": {
                "pre_padding": [1, 1],
                "post_padding": [1, 1],
                "stride": [2, 2],
                "dilation": [1, 1],
            },
        },
        {"type": "PointwiseAttributes"},
        {
            "type": "MatmulAttributes",
            "inputs": {"a_tensor_uid": 2, "b_tensor_uid": 3},
            "outputs": {"c_tensor_uid": 4},
        },
    ],
}


def test_a_hipdnn_graph(read):
    found = read(json.dumps(GRAPH, indent=1))
    assert list(map(str, found.problems)) == [
        "conv n=2 c=8 h=10 k=16 r=3 s=2 g=2 w=12 dtype=fp16",
        "gemm m=6 n=16 k=8 dtype=fp16",
    ]
    assert found.skipped == {"hipDNN's pointwise node": 1}


def test_tensor_parallelism_splits_heads_and_copies_scarce_ones(texts, read):
    assert texts(json.dumps(LLAMA), tp=4, tokens=[3]) == [
        "gemm m=3 n=256 k=512",
        "gemm m=3 n=512 k=128",
        "gemm m=3 n=640 k=512",
        "gemm m=3 n=512 k=320",
    ]  # the logits are 1024 / 4 wide, as QKV is
    with pytest.raises(KernelpoolError, match="--tp 3 does not divide num_attention_heads"):
        read(json.dumps(LLAMA), tp=3)


def compressed(kind, strategy):
    group = {"weights": {"num_bits": 8, "type": kind, "strategy": strategy}, "input_activations": {}}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("stored", "quant", "expected"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, None, "blockscale m=1 n=768 k=512"),
        ({"quant_method": "fp8"}, None, "a8w8 m=1 n=768 k=512 per_tensor=xw"),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, None, "a8w8 m=1 n=768 k=512 per_tensor=xw"),
        (compressed("int", "channel"), None, "a8w8 m=1 n=768 k=512 q=int8"),
        (compressed("float", "channel"), None, "a8w8 m=1 n=768 k=512"),
        ({"quant_method": "awq"}, "a16w4", "a16w4 m=1 n=768 k=512"),
        (None, "A4W4", "a4w4 m=1 n=768 k=512"),
    ],
)
def test_quantisation_leaves_the_logits_alone(texts, stored, quant, expected):
    first, *_, logits = texts(json.dumps({**LLAMA, "quantization_config": stored}), quant=quant, tokens=[1])
    assert (first, logits) == (expected, "gemm m=1 n=1024 k=512")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"quantization_config": {"quant_method": "awq"}}, "awq.*--quant"),
        ({"model_type": "bert"}, "not a Llama-like decoder"),
        ({"hidden_size": 512.5}, "hidden_size is '512.5'"),
        ({"vocab_size": None}, "vocab_size has no value"),
    ],
)
def test_a_config_is_refused_with_its_cause(read, change, cause):
    with pytest.raises(KernelpoolError, match=cause):
        read(json.dumps(LLAMA | change))


def test_what_a_config_leaves_unread_is_named(read):
    text = {**LLAMA, "model_type": "novel", "rms_norm_eps": 1e-6}
    found = read(json.dumps({"model_type": "novel_vl", "text_config": text, "vision_config": {}}))
    assert found.problems
    assert ["novel" in cause or "vision" in cause for cause in found.skipped] == [True, True]


def test_a_folder_stands_for_its_config(tmp_path, read):
    expected = read(json.dumps(LLAMA), "config.json").problems
    assert read_problems([tmp_path]).problems == expected


def test_a_model_quantised_by_modelopt_is_not_read_as_bf16(tmp_path, texts):
    beside = tmp_path / "hf_quant_config.json"
    beside.write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert texts(json.dumps(LLAMA), "config.json", tokens=[1])[0] == "a8w8 m=1 n=768 k=512 per_tensor=xw"
    for text, cause in (('{"quantization": {"quant_algo": "NVFP4"}}', "nvfp4.*--quant"), ("[", "bad JSON")):
        beside.write_text(text)
        with pytest.raises(KernelpoolError, match=cause):
            read_problems([tmp_path])


@pytest.mark.parametrize("name", bundled.models())
def test_every_bundled_model_is_read_whole(name):
    found = read_problems([name.upper()], tp=2)
    assert found.problems
    assert not found.skipped


BUNDLED = ["qwen3-8b", "qwen3-30b-a3b", "llama3-8b", "mixtral-8x7b", "deepseek-v3", "gpt-oss-20b"]
TYPES = [
    "mistral",
    "phi3",
    "granite",
    "olmo2",
    "gemma2",
    "gemma3_text",
    "qwen2",
    "qwen2_moe",
    "glm4",
    "glm4_moe",
]


@pytest.mark.parametrize("name", [*BUNDLED, *TYPES])
def test_a_config_has_the_weights_of_the_model_that_transformers_builds(read, name):
    transformers = pytest.importorskip("transformers")
    import torch

    sizes = dict(bundled.models().get(name, {"model_type": name}))
    sizes.pop("quantization_config", None)
    config = transformers.AutoConfig.for_model(**sizes, num_hidden_layers=4)
    config.vocab_size += -config.vocab_size % 64
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    fused = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj", "kv_a_proj_with_mqa": "q_a_proj"}
    layers, experts = {}, set()
    for path, weight in model.named_parameters(remove_duplicate=False):
        *parent, layer, last = path.split(".")
        if weight.ndim == 3:
            experts.add((weight.shape[0], weight[0].numel()))
        elif weight.ndim == 2 and last == "weight" and layer != "embed_tokens":
            key = (*parent, fused.get(layer, layer))
            has_bias = getattr(model.get_submodule(path.removesuffix(".weight")), "bias", None) is not None
            layers[key] = (layers.get(key, (0,))[0] + weight.shape[0], weight.shape[1], has_bias)
    problems = read(config.to_json_string(use_diff=False), tokens=[1]).problems
    assert {(p.n, p.k, p.bias) for p in problems if p.op == "gemm"} == set(layers.values())
    assert {(p.e, p.d * rows) for p in problems if p.op == "moe" for rows in (p.i, 2 * p.i)} == experts


@pytest.mark.parametrize("document", [GRAPH, bundled.models()["deepseek-v3"]], ids=["graph", "config"])
def test_a_wrong_member_gives_a_message_or_a_result(read, document):
    chance, refused = random.Random(0), 0
    for _ in range(400):
        parent = changed = copy.deepcopy(document)
        while True:
            key = chance.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
            if not isinstance(parent[key], dict | list) or chance.random() < 0.2:
                break
            parent = parent[key]
        parent[key] = chance.choice([None, 0, -1, 1.5, "x", [], [0], {}, True])
        try:
            read(json.dumps(changed), tokens=[1])
        except KernelpoolError as error:
            assert "shapes.txt" in str(error)
            refused += 1
    assert 100 < refused < 400
