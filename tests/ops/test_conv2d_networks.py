"""The distinct convolutions of three networks, at 224 x 224."""

import dataclasses
import functools

import pytest
import torch

import kernelpool as kp
from kernelpool.manifest.matcher import refusal
from kernelpool.ops.schemas.conv2d import Conv
from kernelpool.runtime.choose import by_rule
from kernelpool.runtime.op import Data, op_named
from kernelpool.runtime.site import example_site
from kernelpool.target import Target
from kernelpool.tuner.gate import mismatch


def resnet50(conv):
    yield conv(c=3, h=224, k=64, r=7, s=2)
    c, h = 64, 56
    for width, first_stride in ((64, 1), (128, 2), (256, 2), (512, 2)):
        yield conv(c=c, h=h, k=4 * width, r=1, s=first_stride)
        for s in (first_stride, 1):
            yield conv(c=c, h=h, k=width, r=1)
            yield conv(c=width, h=h, k=width, r=3, s=s)
            c, h = 4 * width, h // s
            yield conv(c=width, h=h, k=c, r=1)


def mobilenet_v2(conv):
    yield conv(c=3, h=224, k=32, r=3, s=2)
    c, h = 32, 112
    stages = (
        (1, 16, [1]),
        (6, 24, [2, 1]),
        (6, 32, [2, 1]),
        (6, 64, [2, 1]),
        (6, 96, [1, 1]),
        (6, 160, [2, 1]),
        (6, 320, [1]),
    )
    for expansion, k, strides in stages:
        for s in strides:
            wide = c * expansion
            if expansion > 1:
                yield conv(c=c, h=h, k=wide, r=1)
            yield conv(c=wide, h=h, k=wide, r=3, s=s, g=wide)
            c, h = k, h // s
            yield conv(c=wide, h=h, k=k, r=1)
    yield conv(c=320, h=7, k=1280, r=1)


def convnext_t(conv):
    c, h = 3, 224
    for k, s in ((96, 4), (192, 2), (384, 2), (768, 2)):
        yield conv(c=c, h=h, k=k, r=s, s=s, pad=0, bias=True)
        c, h = k, h // s
        yield conv(c=c, h=h, k=c, r=7, g=c, bias=True)


NETWORKS = pytest.mark.parametrize("network", [resnet50, mobilenet_v2, convnext_t])


def layers(network, batch):
    return list(dict.fromkeys(network(functools.partial(Conv, n=batch))))


def default_family(problem, target):
    site = example_site(problem, Target.parse(target))
    return next(choice.kernel.family for choice in by_rule(site) if not refusal(choice.kernel, site.facts))


@NETWORKS
@pytest.mark.parametrize("target", ["sm_90/H100/132", "sm_80/A100/108", "gfx942/MI300X/304"])
def test_depthwise_layers_default_to_a_kernel_of_ours(network, target):
    for problem in layers(network, 32):
        assert problem.g == 1 or default_family(problem, target) in ("halo", "depthwise"), problem


@pytest.mark.parametrize("variant", [{"bias": True}, {"n": 1}, {"n": 1, "layout": "nchw"}], ids=str)
@NETWORKS
def test_hopper_leaves_the_vendor_no_layer_with_a_bias_or_a_batch_of_one(network, variant):
    for problem in layers(network, 32):
        assert default_family(dataclasses.replace(problem, **variant), "sm_90/H100/132") != "vendor", problem


@pytest.mark.gpu
@NETWORKS
@pytest.mark.parametrize("batch", [1, 32])
def test_every_layer_is_right(network, batch):
    op = op_named("conv")
    for problem in layers(network, batch):
        call = op.example(problem, Data(torch.device("cuda")))
        stride, padding, dilation, _, groups = call.options
        found = kp.conv2d(*call.tensors[:3], stride, padding, dilation, groups)
        assert not mismatch(str(problem), found, *op.reference(*call.flat))
