import random
import struct

import pytest

from kernelpool.errors import ManifestError
from kernelpool.manifest import Arg
from kernelpool.manifest.arguments import Parameter, check_signature, pack_scalars
from kernelpool.manifest.expression import evaluate
from kernelpool.manifest.guarantees import Guarantees


def random_sum(draw, depth):
    """An expression, and a function of the facts that computes it without the parser."""
    if depth == 0:
        leaf = draw.choice(["m", "n", 2, 3, 8])
        return str(leaf), lambda facts: facts.get(leaf, leaf)
    (a, left), (b, right) = random_sum(draw, depth - 1), random_sum(draw, draw.randrange(depth))
    form, apply = draw.choice(
        [
            ("({} + {})", int.__add__),
            ("({} - {})", int.__sub__),
            ("({} * {})", int.__mul__),
            ("min({}, {})", min),
        ]
    )
    return form.format(a, b), lambda facts: apply(left(facts), right(facts))


def test_expressions_compute_and_their_hints_are_never_false():
    draw, known = random.Random(0), Guarantees(["m % 8 == 0 and n % 6 == 0"])
    for _ in range(500):
        text, compute = random_sum(draw, 3)
        facts = {"m": 8 * draw.randrange(100), "n": 6 * draw.randrange(100)}
        assert evaluate(text, facts) == compute(facts)
        assert compute(facts) % known.divisor(text) == 0
    assert (known.divisor("m * n"), known.divisor("m + n"), known.divisor("k")) == (16, 2, 1)


@pytest.mark.parametrize(
    "text",
    [
        "open('f')",
        "m.real.imag",
        "[m]",
        "2 ** 99",
        "'a' * 9",
        "1 << 99",
        "m // 0",
        "q",
        "m +",
        "-" * 200 + "1",
    ],
)
def test_anything_else_is_refused(text):
    with pytest.raises(ManifestError):
        evaluate(text, {"m": 1})


def test_arguments_lie_where_c_puts_them():
    args = [Arg("a", "i32", "m"), Arg("p", "*", "x"), Arg("b", "u8", "1", padding=7), Arg("c", "fp32", "0.5")]
    assert pack_scalars(args, {"m": -3}) == struct.pack("@iPB7xf", -3, 0, 1, 0.5)
    with pytest.raises(ManifestError, match="does not fit i32"):
        pack_scalars(args, {"m": 1 << 31})


def test_arguments_are_checked_against_the_binary():
    declared = [Parameter(0, 4, "m"), Parameter(4, 4, "n")]
    m, n = Arg("m", "i32", "m"), Arg("n", "i32", "n")
    check_signature([m, n], declared)
    for wrong in ([n, m], [m], [m, n, Arg("k", "i32", "k")], [Arg("m", "i64", "m")]):
        with pytest.raises(ManifestError):
            check_signature(wrong, declared)
