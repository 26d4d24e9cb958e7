"""Whole models before and after `kp.optimize`, with random bf16 weights. Needs torchvision and transformers.

python benchmarks/models.py              tune, check and time each model
python benchmarks/models.py --problems   list the problems that they meet; this needs no GPU
"""

import argparse
import copy
import functools
import json
import statistics
import time

import torch

import kernelpool as kp
from kernelpool.shapes import bundled, format_problems

BATCH, CONTEXT, LAYERS = 32, 128, 8
SAMPLES, CALLS = 21, 2


def vision(name, device):
    import torchvision

    with device:
        model = torchvision.models.get_model(name)
        images = torch.randn(BATCH, 3, 224, 224)
    for label, parameter in model.named_parameters():
        if label.endswith("layer_scale"):  # it starts at 1e-6, which would hide any error in the blocks
            parameter.data.fill_(0.2)
    form = {"dtype": torch.bfloat16, "memory_format": torch.channels_last}
    return model.eval().to(**form), images.to(**form)


class DecoderStep(torch.nn.Module):
    """One token of Transformers' Qwen3, over a cache that every call finds at the same length."""

    def __init__(self, name):
        import transformers

        super().__init__()
        config = transformers.AutoConfig.for_model(**bundled.models()[name], num_hidden_layers=LAYERS)
        self.model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        shape = (LAYERS, 2, 1, config.num_key_value_heads, CONTEXT, config.head_dim)
        self.register_buffer("cache", torch.randn(shape, dtype=torch.bfloat16))
        self.register_buffer("position", torch.full((1, 1), CONTEXT - 1))

    def update(self, key, value, layer, *_, **__):
        keys, values = self.cache[layer]
        keys[:, :, -1:], values[:, :, -1:] = key, value
        return keys, values

    def forward(self, token):
        unmasked = {"full_attention": None}
        step = self.model(token, unmasked, position_ids=self.position, past_key_values=self, use_cache=True)
        return step.logits


def decoder(name, device):
    with device:
        return DecoderStep(name).eval(), torch.tensor([[1234]])


def decoder_with_fused_norms(name, device):
    """Transformers spends eight launches on each RMSNorm, and torch's own spends one."""
    model, token = decoder(name.removesuffix("-fused-norms"), device)
    for path, norm in list(model.named_modules()):
        if path.endswith("norm"):
            model.set_submodule(path, torch.nn.RMSNorm(norm.weight.shape, 1e-6, True, device, torch.bfloat16))
    return model, token


MODELS = {
    "resnext50_32x4d": vision,
    "convnext_tiny": vision,
    "qwen3-8b": decoder,
    "qwen3-1.7b": decoder,
    "qwen3-8b-fused-norms": decoder_with_fused_norms,
}


def captured(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = call()
    return graph.replay, output


def milliseconds(calls):
    """Medians of samples taken in turn."""
    samples = [[] for _ in calls]
    for _ in range(SAMPLES):
        for call, times in zip(calls, samples, strict=True):
            call()
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(CALLS):
                call()
            torch.cuda.synchronize()
            times.append(1000 * (time.perf_counter() - start) / CALLS)
    return [round(statistics.median(times), 3) for times in samples]


def compare(plain, example, tune):
    routed = copy.deepcopy(plain)
    report = kp.optimize(routed, example, tune=tune)
    eager = [functools.partial(model, example) for model in (plain, routed)]
    row = {"eager_ms": milliseconds(eager)}
    replays, outputs = zip(*map(captured, eager), strict=True)
    row["graph_ms"] = milliseconds(replays)
    for mode in ("eager", "graph"):
        row[f"{mode}_speed_up"] = round(row[f"{mode}_ms"][0] / row[f"{mode}_ms"][1], 3)
    exact = copy.deepcopy(plain).float()(example.float() if example.is_floating_point() else example)
    before, after = row["error_against_fp32"] = [
        float((out - exact).norm() / exact.norm()) for out in outputs
    ]
    assert after <= 1.5 * before, f"the outputs do not match: {row}"
    return {**row, "kernels": {str(problem): kernel for problem, kernel in report.kernels.items()}}


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--problems", action="store_true")
    parser.add_argument("--tune", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    problems = {}
    for name in arguments.names:
        model, example = MODELS[name](name, torch.device("cpu" if arguments.problems else "cuda"))
        if arguments.problems:
            problems |= kp.optimize(model, example, tune=False).kernels
        else:
            print(json.dumps({"model": name, **compare(model, example, arguments.tune)}), flush=True)
    if arguments.problems:
        print(format_problems(problems), end="")


if __name__ == "__main__":
    main()
