"""Describing a kernel, finding it, and the mistakes that must be caught before it can serve."""

import json
import random
import re
import sys
import warnings
from pathlib import Path

import jsonschema
import pytest
import torch
import yaml

import kernelpool as kp
from kernelpool.errors import KernelpoolError, KernelpoolWarning
from kernelpool.foreign import files
from kernelpool.foreign.schema import json_schema
from kernelpool.runtime import catalogue

DOCS = Path(__file__).parents[2] / "docs"


def operands(m=3, n=70, k=34, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return (torch.randint(-3, 4, (rows, k), generator=generator).to(dtype) for rows in (m, n))


def served(name, x, w, target="gfx942"):
    with kp.emulate(target), kp.force(name):
        return kp.gemm(x, w)


def names():
    return sorted(kernel.name for kernel in catalogue.foreign("gemm"))


@pytest.mark.parametrize(
    ("file", "dtype", "target"),
    [
        ("dots.s", torch.float32, "gfx942"),
        ("dots.hip", torch.float16, "gfx90a"),
        ("triton_tiles.py", torch.bfloat16, "gfx942"),
        ("gluon_dots.py", torch.float32, "gfx1201"),
        ("in_float32.py", torch.bfloat16, "gfx942"),
    ],
)
def test_example_serves(file, dtype, target):
    x, w = operands(dtype=dtype)
    assert torch.equal(served(kp.register(file)[0], x, w, target), (x.float() @ w.float().T).to(dtype))


def test_every_example_validates_with_no_gpu(cli, cubin, edit):
    cubin("sm_90")
    edit("gemv.cu", "ROWS: [1, 2, 4]", "ROWS: [4]")
    edit("triton_tiles.py", "DTYPE: [bf16, fp16], TILE: [32, 64]", "DTYPE: [bf16], TILE: [32]")
    assert "sound kernels: 9, errors: 0, warnings: 0" in cli("kernel", "validate", "--strict", ".")


def test_run_covers_the_edges_and_prints_the_buffer(cli):
    rows = json.loads(cli("kernel", "run", "dots.s", "--json", "--arguments"))
    sizes = [dict(re.findall(r"([mnk])=(\d+)", row["problem"])) for row in rows]
    assert {"1", "64", "65"} <= {each["n"] for each in sizes}
    assert {"m": "1", "n": "1", "k": "2"} in sizes
    columns = rows[0]["launches"][0]["arguments"][3]
    assert (columns["offset"], columns["bytes"]) == (32, "41 00 00 00")


MISTAKES = {
    "swapped values": (
        ("value: n}", "value: K}", "value: k}", "value: n}", "value: K}", "value: k}"),
        "the gate",
    ),
    "swapped names": (
        ("name: columns, t", "name: D, t", "name: depth, t", "name: columns, t", "name: D,", "name: depth,"),
        "at byte 32",
    ),
    "wrong padding": (("padding: 8", "padding: 4"), "at byte 28"),
    "false divisibility": (("requires: [k % 2 == 0]", "requires: []"), "the gate"),
    "a block too large": (("block: [64]", "block: [128]"), "at most 64"),
    "too much LDS": (("block: [64]", "block: [64]\n; shared: 70000"), "do not fit"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_caught_before_the_kernel_serves(cli, edit, mistake):
    pairs, message = MISTAKES[mistake]
    edit("dots.s", *pairs)
    cli("kernel", "run", "dots.s", fails=True)
    if message != "the gate":
        assert message in cli("kernel", "validate", "dots.s", fails=True)
    with warnings.catch_warnings(action="ignore"), pytest.raises(KernelpoolError, match=message):
        served(kp.register("dots.s")[0], *operands(k=33 + (mistake != "false divisibility")))


def test_cpp_arguments_in_another_order_are_refused(cli, edit):
    edit("dots.hip", "int n, int k", "int k, int n")
    assert "takes x, w, out, k, n" in cli("kernel", "validate", "dots.hip", fails=True)


def test_what_is_left_unsaid_is_not_claimed():
    [name] = kp.register("dots.s")
    x, w = operands(k=68)
    for call in (
        (x[:, :32], w[:, :32]),
        (x[None].expand(2, -1, -1), w[None].expand(2, -1, -1)),
        (x.half(), w.half()),
    ):
        with pytest.raises(ValueError, match="is forced, and cannot run"):
            served(name, *call)


def test_an_entered_kernel_does_not_serve_until_it_has_won():
    kp.register(lambda *flat: torch.zeros(3, 70), op="gemm", name="zeros")
    x, w = operands()
    assert torch.equal(kp.gemm(x, w), x @ w.T)


def test_every_fault_is_reported_with_its_line(cli, edit):
    edit(
        "dots.s",
        "k % 2",
        "kk % 2",
        '"*fp32", value: w',
        '"*fp32", value: weight',
        "u32, value: k",
        "u33, value: k",
    )
    edit("dots.hip", "grid:", "gird:", "block: [64]", "block: 64")
    printed = cli("kernel", "validate", "dots.s", "dots.hip", fails=True)
    places = re.findall(r"error: \S*/(dots\.\w+:\d+): ", printed)
    assert places == ["dots.s:8", "dots.s:13", "dots.s:16", "dots.hip:8", "dots.hip:9"]


def test_strict_fails_on_a_missing_origin(cli, edit):
    edit("dots.s", "; origin: kernelpool examples\n", "")
    assert "gives no origin" in cli("kernel", "validate", "dots.s")
    cli("kernel", "validate", "--strict", "dots.s", fails=True)


def test_validating_for_a_target_never_passes_having_built_nothing(cli, edit):
    assert "nothing was checked" in cli("kernel", "validate", "dots.s", "--target", "sm_90", fails=True)
    assert "no AMD target" in cli("kernel", "validate", "dots.s", "--target", "MI30", fails=True)
    report = json.loads(cli("kernel", "validate", "dots.s", "dots.ptx", "--target", "MI300X", "--json"))
    assert (report["sound"], report["skipped"]) == (["gemm.assembly_dots"], ["gemm.ptx_dots"])
    edit("dots.s", "padding: 8", "padding: 4")
    for target in ("MI300X", "gfx950,gfx942"):
        assert "at byte 28" in cli("kernel", "validate", "dots.s", "--target", target, fails=True)


@pytest.mark.parametrize(
    ("old", "new", "advice"),
    [
        ('"cdiv(n, 64)"', "cdiv(n, 64)", "quote one that has a comma"),
        ('"cdiv(n, 64)"', "n / 64", "divide with //"),
        ("origin: kernelpool examples", "origin:", "origin: expected text, found nothing"),
        ("block: [64]", "block: 64", "block: expected a list, found a whole number"),
        ("kernelpool: 1", 'kernelpool: "1"', "starts with `kernelpool: 1`"),
    ],
)
def test_a_slip_gets_advice(edit, old, new, advice):
    edit("dots.s", old, new)
    with pytest.raises(KernelpoolError, match=advice):
        kp.register("dots.s")


def test_a_comment_needs_no_space_after_its_mark(edit):
    edit("dots.s", "\n; ", "\n;")
    assert kp.register("dots.s") == ["gemm.assembly_dots"]


def test_parameters_multiply_and_conditions_prune_them(edit):
    edit("gemv.cu", "[m == 1,", "[m == 1, ROWS * THREADS != 512,")
    combinations = [name.partition(":")[2] for name in kp.register("gemv.cu")]
    assert combinations == [f"ROWS={r}:THREADS={t}" for r, t in ((1, 128), (1, 256), (2, 128), (4, 256))]
    kernel = catalogue.find("gemm.cuda_gemv:ROWS=4:THREADS=256")
    assert (kernel.launches[0].grid, kernel.launches[0].block) == (("n // 4",), (256,))


def test_a_template_instance_is_found_by_its_cpp_name(cli, edit):
    edit("dots.hip", "__global__", "template <int> __global__", "// block:", "// entry: dots<4>\n// block:")
    edit(
        "dots.hip", "// grid", "// language: cuda\n// grid", "_Float16", "float", "fp16", "fp32", to="dots.cu"
    )
    for name in ("dots.hip", "dots.cu"):
        assert "sound kernels: 1" in cli("kernel", "validate", name)


def test_a_change_to_an_included_file_makes_a_new_kernel(edit):
    from kernelpool.build import digest

    edit("gemv.cu", "#include <cuda_bf16.h>", '#include "own.h"')
    digests = set()
    for text in ("// one", "// and two"):
        Path("own.h").write_text(text)
        digests.add(digest(files.load(Path("gemv.cu"))[0]))
    assert len(digests) == 2


def test_the_path_is_searched_at_any_depth_past_what_is_broken(monkeypatch, folder):
    (deep := folder / "pool" / "a" / "b").mkdir(parents=True)
    Path("dots.s").rename(deep / "dots.s")
    (deep / "loop").symlink_to(folder / "pool")
    (deep / "a_broken.yaml").write_text("kernelpool: 1\nop: [")
    (deep / "unrelated.yaml").write_text("jobs: [")
    monkeypatch.setenv("KERNELPOOL_PATH", f"{folder / 'pool'}:{folder / 'in_float32.py'}")
    with pytest.warns(KernelpoolWarning, match=r"a_broken\.yaml:\d: not valid YAML") as caught:
        assert names() == ["gemm.assembly_dots", "gemm.in_float32"]
    assert len(caught) == 1


def test_entry_points(monkeypatch, folder):
    (package := folder / "site" / "their_kernels").mkdir(parents=True)
    (package / "__init__.py").touch()
    Path("dots.s").rename(package / "dots.s")
    (record := folder / "site" / "their_kernels-1.dist-info").mkdir()
    (record / "METADATA").write_text("Name: their-kernels\nVersion: 1")
    (record / "entry_points.txt").write_text(
        "[kernelpool.kernels]\nbroken = missing_module\ngood = their_kernels"
    )
    monkeypatch.syspath_prepend(folder / "site")
    with pytest.warns(KernelpoolWarning, match="missing_module"):
        assert names() == ["gemm.assembly_dots"]
    del sys.modules["their_kernels"]


def test_add_drafts_then_enters_and_remove_takes_out(cli, edit):
    cli("isa", "asm", "dots.s", "-o", "theirs.co")
    assert "TODO" in cli("kernel", "add", "theirs.co", "--dry-run")
    assert not Path("theirs.kernel.yaml").exists()
    assert "is a draft" in cli("kernel", "add", "theirs.co", "--origin", "me")
    draft = yaml.safe_load(Path("theirs.kernel.yaml").read_text())
    assert [(arg["value"], arg.get("padding")) for arg in draft["args"]] == [
        ("x", None),
        ("w", None),
        ("out", 8),
        *[("TODO", None)] * 2,
    ]
    assert cli("kernel", "add", "theirs.co", fails=True).count("still to be filled in") == 4

    edit(
        "theirs.kernel.yaml",
        "x: TODO",
        "x: fp32",
        "[TODO]",
        '["cdiv(n, 64)", m]',
        "requires: []",
        "requires: [k % 2 == 0]",
    )
    edit(
        "theirs.kernel.yaml",
        '"columns", type: "i32", value: TODO',
        "columns, type: i32, value: n",
        "value: TODO",
        "value: k",
    )
    cli("kernel", "add", "theirs.co")
    [row] = json.loads(cli("kernel", "list", "--foreign", "--json"))
    assert (row["kernel"], row["origin"]) == ("gemm.theirs", "me")
    x, w = operands()
    assert torch.equal(served("theirs", x, w), x @ w.T)
    cli("kernel", "remove", "theirs.co")
    assert names() == []


@pytest.mark.parametrize("name", ["gemv.cu", "dots.hip", "dots.ptx", "triton_tiles.py", "padded.cubin"])
def test_a_draft_has_every_argument(cli, cubin, name):
    if name.endswith(".cubin"):
        cubin("sm_80")
        Path("padded.kernel.yaml").unlink()
        expected = 1
    else:
        expected = Path(name).read_text().count("- {name:")
        Path(name).write_text(Path(name).read_text().replace("kernelpool: 1", ""))
    assert len(yaml.safe_load(cli("kernel", "add", name, "--dry-run"))["args"]) == expected


def test_a_triton_function_is_registered_as_an_object(monkeypatch, folder):
    monkeypatch.syspath_prepend(folder)
    from triton_tiles import tiles

    pointers = [{"name": name, "type": "*fp16", "value": name} for name in ("x", "w", "out")]
    sizes = [{"name": name, "type": "i32", "value": name} for name in "mnk"]
    grid = ["cdiv(m, 32)", "cdiv(n, 32)"]
    assert kp.register(tiles, op="gemm", constants={"TILE": 32}, grid=grid, args=pointers + sizes) == [
        "gemm.tiles"
    ]
    x, w = operands(dtype=torch.float16)
    assert torch.equal(served("tiles", x, w), (x.float() @ w.float().T).half())
    del sys.modules["triton_tiles"]


def test_an_added_callable_is_found_and_gated_by_a_new_process(command):
    command("kernel", "add", "in_float32.py")
    [row] = json.loads(command("kernel", "run", "in_float32", "--shape", "m=2 n=8 k=16", "--json").stdout)
    assert row["verdict"] == "passed"


def test_the_published_schema_is_current_and_accepts_the_examples():
    schema = json.loads((DOCS / "manifest.schema.json").read_text())
    assert schema == json_schema()
    manifest = yaml.safe_load(Path("padded.kernel.yaml").read_text())
    jsonschema.validate(manifest, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(manifest | {"gird": []}, schema)
    page = (DOCS / "kernels.md").read_text()
    assert [name for name in schema["properties"] if f"`{name}`" not in page] == []


@pytest.mark.parametrize(
    "text",
    [
        "a: &a [1]\nb: *a",
        "a: " + "[" * 100_000,
        "a: !!python/object/apply:os.getpid []",
        "op: gemm\nop: gemm",
    ],
)
def test_hostile_yaml(text):
    Path("k.yaml").write_text(f"kernelpool: 1\n{text}")
    with pytest.raises(KernelpoolError, match=r"k\.yaml:\d"):
        files.load(Path("k.yaml"))


def test_damaged_manifests_give_clear_errors(cubin):
    cubin("sm_80")
    whole, generator = (
        Path("padded.kernel.yaml").read_text() + "parameters: {A: [1]}\ndtypes: {x: fp32}\n",
        random.Random(0),
    )
    words = list(re.finditer(r"[\w.]+|\[.*?\]|\{.*?\}", whole))
    others = [
        "[]",
        "{}",
        "null",
        "-1",
        "1e99",
        "true",
        "[[1]]",
        "x.y.z",
        "''",
        "A",
        "9" * 5000,
        "tensormap",
        '"\\0"',
        "min()",
    ]
    for _ in range(1500):
        word = generator.choice(words)
        Path("k.yaml").write_text(whole[: word.start()] + generator.choice(others) + whole[word.end() :])
        try:
            files.load(Path("k.yaml"), is_named=True)
        except KernelpoolError as error:
            assert "k.yaml" in str(error)
