import re
from xml.etree import ElementTree

import pytest

from kernelpool.bench.html import Roofs, render
from kernelpool.bench.measure import Measurement
from kernelpool.ops.schemas.gemm import Gemm
from kernelpool.target import Target

TARGET, ROOFS = Target("sm_90", "H100", 132), Roofs(3e6, {"bf16": 8e8})
THIN, SQUARE = Gemm(m=1, n=4096, k=4096), Gemm(m=4096, n=4096, k=4096)


def plot(page):
    return ElementTree.fromstring(re.search("<svg.*</svg>", page, re.DOTALL)[0])


def test_losses_are_counted_and_drawn_like_wins():
    rows = [Measurement(THIN, "a", 10, 5, {"p": 20, "q": 30}), Measurement(SQUARE, "b", 400, 9, {"p": 200})]
    page = render([*rows, Measurement(THIN, "c", 10, None, {})], TARGET, "graph", ROOFS)
    assert "<strong>1.00" in page
    assert "Slower on 1 of 2" in page
    assert re.findall(r'bar (\w+)"><span style="width: ([\d.]+)%', page) == [
        ("win", "50.0"),
        ("loss", "50.0"),
    ]


def test_a_call_at_the_floor_lies_on_the_roof():
    at_floor = [(THIN, THIN.traffic / 3e6), (SQUARE, SQUARE.flops / 8e8)]
    svg = plot(
        render([Measurement(problem, "k", us, us, {}) for problem, us in at_floor], TARGET, "graph", ROOFS)
    )
    x0, y0, ridge, top, _ = map(float, re.findall(r"[\d.]+", svg.find("path[@class='roof']").get("d")))
    dots = [(float(dot.get("cx")), float(dot.get("cy"))) for dot in svg.iter("circle")]
    assert len(dots) == 2
    for x, y in dots:
        assert y == pytest.approx(max(top, y0 + (top - y0) * (x - x0) / (ridge - x0)), abs=0.5)


def test_names_stay_text():
    name = '<script src="x">'
    row = Measurement(THIN, name, 1, None, {name: 2}, {name: name})
    assert "<script" not in render([row], Target("cpu", name, 1), "eager", None)


def test_the_command_writes_a_page_that_needs_nothing_else(command, tmp_path):
    (tmp_path / "s.csv").write_text("op,sizes\ngemm,m=2 n=8 k=32\n")
    command("bench", tmp_path / "s.csv", "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "gemm m=2 n=8 k=32" in plot(page).find("g/title").text
    assert not re.search(r"src=|href=|url\(|@import", page)
