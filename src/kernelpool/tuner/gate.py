"""The gate that every kernel passes before it is timed."""

import secrets
from collections.abc import Sequence

import torch
from torch import Tensor

from kernelpool.build import Built
from kernelpool.errors import KernelpoolError
from kernelpool.manifest import Kernel
from kernelpool.problem import Problem
from kernelpool.runtime.choose import built_for
from kernelpool.runtime.device import Device
from kernelpool.runtime.op import Call, Data, Expected, op_named
from kernelpool.runtime.plan import plan_of, run_plan
from kernelpool.runtime.site import Site, site_of
from kernelpool.tuner.guarded import HUGE, NAN, Guarded, GuardedMemory, bits

_FNUZ_NAN = 0x80


class WrongResult(KernelpoolError):
    """A kernel failed the gate."""


class Gate:
    """One problem's inputs and references, made once for any number of kernels."""

    def __init__(self, problem: Problem, device: Device, seed: int | None = None) -> None:
        op, seed = op_named(problem.op), secrets.randbits(32) if seed is None else seed
        kinds = (False, True) if op.is_exact(problem) else (False,)
        self._cases = [_Case(problem, device, Data(device.place, exact=exact, seed=seed)) for exact in kinds]
        self.device, self.site, self.call = device, self._cases[0].site, self._cases[0].call

    def check(self, kernel: Kernel, built: Built | None = None) -> None:
        """Raises WrongResult. The kernel must accept `site`."""
        built = built or built_for(kernel, self.device.target)
        random, *exact = self._cases
        first = random.run(kernel, built, NAN)
        random.compare(first, NAN)
        second = random.run(kernel, built, HUGE)
        if kernel.atomics or any(expected.written is not None for expected in random.expected):
            random.compare(second, HUGE)
        if not kernel.atomics:
            random.require_same_bits(first, second)
        for case in exact:
            case.compare(case.run(kernel, built, NAN), NAN)
        if built is None:  # a callable may take another path when it makes its own outputs
            random.compare(run_plan(plan_of(kernel, None, self.site, self.device), self.call), None)


def mismatch(name: str, output: Tensor, expected: Expected) -> str | None:
    """A description of the elements that are out of bounds, if any is."""
    found, value = output.to(expected.value.dtype), expected.value
    is_right = ((found - value).abs() <= expected.bound) | (found == value) | (found.isnan() & value.isnan())
    if expected.written is not None:
        is_right |= ~expected.written
    if is_right.all():
        return None
    first = torch.unravel_index((~is_right).flatten().byte().argmax(), is_right.shape)
    return (
        f"{int((~is_right).sum())} of {found.numel()} elements of {name} are wrong: "
        f"{name}{list(map(int, first))} is {found[first].item():.6g}, not {value[first].item():.6g}"
    )


class _Case:
    def __init__(self, problem: Problem, device: Device, data: Data) -> None:
        self.op, self.device, self.is_exact = op_named(problem.op), device, data.exact
        example, count = self.op.example(problem, data), len(self.op.inputs)
        site = site_of(self.op, example, device.target)
        assert isinstance(site, Site)
        own_bound = self.op.exact_reference if data.exact else None
        self.site, self.expected = site, list((own_bound or self.op.reference)(*example.flat))
        if data.exact and not own_bound:
            self.expected = [
                Expected(expected.value.to(spec.dtype).to(expected.value.dtype), 0.0, expected.written)
                for expected, spec in zip(self.expected, site.outputs, strict=True)
            ]
        self._inputs: dict[str, tuple[Guarded, Tensor]] = {}
        for name, tensor in zip(self.op.inputs, example.tensors, strict=False):
            if tensor is not None:
                held = Guarded(
                    tensor, device.place, _FNUZ_NAN if tensor.dtype == torch.float8_e4m3fnuz else NAN
                )
                bits(held.tensor).copy_(bits(tensor))
                self._inputs[name] = held, held.arena.clone()
        inputs = [self._inputs[name][0].tensor if name in self._inputs else None for name in self.op.inputs]
        self.call = Call((*inputs, *example.tensors[count:]), example.options)
        pairs = zip(example.tensors[count:], site.outputs, strict=True)
        self._models = [spec.empty("meta") if given is None else given for given, spec in pairs]

    def run(self, kernel: Kernel, built: Built | None, poison: int) -> list[Tensor]:
        memory = GuardedMemory(self.device, poison)
        outputs = [Guarded(model, self.device.place, poison) for model in self._models]
        tensors = (*self.call.tensors[: len(self.op.inputs)], *(output.tensor for output in outputs))
        try:
            run_plan(plan_of(kernel, built, self.site, self.device, memory), Call(tensors, self.call.options))
            self.device.synchronize()
        finally:
            changed = self._restore_inputs()
        if changed:
            raise WrongResult(f"wrote to or around its input {changed[0]}")
        if fault := memory.fault():
            raise WrongResult(fault)
        values = [output.take() for output in outputs]
        for name, output in zip(self.op.outputs, outputs, strict=True):
            if not output.is_clean():
                raise WrongResult(f"wrote outside {name}")
        return values

    def compare(self, outputs: Sequence[Tensor], poison: int | None) -> None:
        for name, output, spec, expected in zip(
            self.op.outputs, outputs, self.site.outputs, self.expected, strict=True
        ):
            if (tuple(output.shape), output.dtype) != (tuple(spec.shape), spec.dtype):
                raise WrongResult(
                    f"{name} is {output.dtype} {tuple(output.shape)}, not {spec.dtype} {spec.shape}"
                )
            if wrong := mismatch(name, output, expected):
                raise WrongResult(f"on small integers, {wrong}" if self.is_exact else wrong)
            if expected.written is not None and poison is not None:
                spared = bits(output)[~expected.written.expand(output.shape)]
                if (spared.view(torch.uint8) != poison).any():
                    raise WrongResult(f"wrote to elements of {name} that must be left alone")

    def require_same_bits(self, first: Sequence[Tensor], second: Sequence[Tensor]) -> None:
        for name, one, other, expected in zip(self.op.outputs, first, second, self.expected, strict=True):
            differs = bits(one) != bits(other)
            if (differs if expected.written is None else differs & expected.written).any():
                raise WrongResult(f"a second run gave other bits in {name}")

    def _restore_inputs(self) -> list[str]:
        changed = []
        for name, (held, pristine) in self._inputs.items():
            if not torch.equal(held.arena.view(torch.int64), pristine.view(torch.int64)):
                changed.append(name)
                held.arena.copy_(pristine)
        return changed
