import csv
import os
import random
from pathlib import Path

import pytest

from kernelpool.errors import KernelpoolError
from kernelpool.shapes import format_problems, read_problems
from kernelpool.tables import format_table, parse_time, read_table

BF16 = (
    "M,N,K,bias,dtype,outdtype,scaleAB,bpreshuffle\n"
    "16,128,2880,True,torch.bfloat16,torch.bfloat16,False,False\n"
    "32,256,512,False,torch.bfloat16,torch.float32,False,False\n"
)
BF16_PROBLEMS = ["gemm m=16 n=128 k=2880 bias=1", "gemm m=32 n=256 k=512 out=fp32"]
MOE = (
    "token,model_dim,inter_dim,expert,topk,act_type,dtype,"
    "q_dtype_a,q_dtype_w,q_type,use_g1u1,doweight_stage1\n"
)
HABITS = {
    "whole numbers as floats": lambda text: text.replace("16,128", "16.0,128.00"),
    "repeated rows and header": lambda text: text * 2,
    "padded cells": lambda text: text.replace(",", "  , "),
    "blank rows": lambda text: text.replace("\n", "\n\n,,,,,,,\n"),
    "a title": lambda text: "Shapes for Zoë, final\n\n" + text,
    "a row of totals": lambda text: text + "Total,384,3392,,,,,\n",
    "upper case": str.upper,
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "no last newline": str.rstrip,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "a BOM": lambda text: "\ufeff" + text,
}


@pytest.mark.parametrize("habit", HABITS)
def test_a_habit_of_saving_changes_nothing(texts, habit):
    assert texts(HABITS[habit](BF16)) == BF16_PROBLEMS


def test_habits_combine(texts):
    chance = random.Random(0)
    for _ in range(100):
        text = BF16
        for habit in HABITS.values():
            text = habit(text) if chance.random() < 0.5 else text
        assert texts(text) == BF16_PROBLEMS


@pytest.mark.parametrize("cell", ["16.5", "-16", "1.000", "1e3", "=8*2", "__import__('os')", ""])
def test_a_bad_size_is_an_error_with_its_row_and_column(read, cell):
    with pytest.raises(KernelpoolError, match=r"shapes.txt:3: n "):
        read(BF16.replace("256", cell))


def test_a_spreadsheet_error_is_not_a_comment(read, texts):
    assert texts(BF16.replace("\n32,", "\n# 32,")) == BF16_PROBLEMS[:1]
    with pytest.raises(KernelpoolError, match=":3: m is '#REF!'"):
        read(BF16.replace("\n32,", "\n#REF!,"))


def test_our_own_table_mixes_ops_and_reads_back(read, texts):
    text = "note,op,sizes\nx,gemm,m=1 n=2 k=3\n,CONV,n=1 c=8 h=9 k=8 r=3\ny,gemm,k=3 m=1 n=2 b=1\n"
    assert texts(text) == ["gemm m=1 n=2 k=3", "conv n=1 c=8 h=9 k=8 r=3"]
    assert texts(format_problems(read(text).problems)) == texts(text)
    with pytest.raises(KernelpoolError, match=":2: there is no op 'gem'"):
        read("op,sizes\ngem,m=1 n=2 k=3\n")


@pytest.mark.parametrize(
    ("name", "hints", "expected"),
    [
        ("a8w8_blockscale_untuned_gemm.csv", {}, "blockscale m=1 n=32 k=128"),
        ("dsv3_a4w4_blockscale_untuned_gemm.csv", {}, "a4w4 m=1 n=32 k=128"),
        ("bf16_untuned_gemm.csv", {}, "gemm m=1 n=32 k=128"),
        ("asm_a8w8_gemm.csv", {}, "a8w8 m=1 n=32 k=128 q=int8"),
        ("llama.csv", {"op": "a16w4"}, "a16w4 m=1 n=32 k=128"),
        ("llama.csv", {"op": "a8w8"}, "a8w8 m=1 n=32 k=128"),
        ("llama.csv", {"op": "a8w8", "quant": "int8"}, "a8w8 m=1 n=32 k=128 q=int8"),
        ("a8w8_blockscale.csv", {"op": "gemm"}, "gemm m=1 n=32 k=128"),
    ],
)
def test_bare_sizes_take_their_op_from_the_flag_or_the_name(texts, name, hints, expected):
    assert texts("M,N,K\n1,32,128\n", name, **hints) == [expected]


@pytest.mark.parametrize("name", ["llama70B_untuned_gemm.csv", "a8w8_or_bf16.csv"])
def test_bare_sizes_are_not_guessed_at(read, name):
    with pytest.raises(KernelpoolError, match="give --op"):
        read("M,N,K\n1,32,128\n", name)


def test_columns_outrank_the_flag(texts):
    assert texts(BF16, op="a4w4") == BF16_PROBLEMS
    assert texts("B,M,N,K,q_dtype_w\n2,1,2,3,torch.int8\n", op="gemm") == ["a8w8 m=1 n=2 k=3 b=2 q=int8"]


def test_pre_shuffled_lists_are_tuned_pre_shuffled(read):
    (problem,) = read("M,N,K\n1,32,128\n", "a8w8_blockscale_bpreshuffle_untuned_gemm.csv").problems
    assert "shuffled" in problem.sizes
    assert problem.column_scales
    assert read(BF16.replace("False\n", "True\n")).problems[0].w_layout == "shuffled"


def moe_row(activation, x, w, scales, tail="1,0"):
    dtypes = f"torch.bfloat16,torch.{x},torch.{w}"
    return f"4,256,128,8,2,ActivationType.{activation},{dtypes},QuantType.{scales},{tail}\n"


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (moe_row("Gelu", "bfloat16", "bfloat16", "No", "0,1"), "act=gelu gated=0 weight_first=1"),
        (moe_row("Silu", "int8", "int8", "per_Tensor"), "q=int8 scale=tensor"),
        (moe_row("Silu", "float8_e4m3fnuz", "float8_e4m3fnuz", "per_Token"), "q=fp8fnuz"),
        (moe_row("Silu", "float8_e4m3fn", "float8_e4m3fn", "per_128x128"), "q=fp8 scale=block"),
        (moe_row("Swiglu", "bfloat16", "float4_e2m1fn_x2", "per_1x32"), "q=mxfp4 act=swiglu"),
        (moe_row("Silu", "float8_e4m3fn", "float4_e2m1fn_x2", "per_1x32"), "q=mxfp4 a=fp8"),
    ],
)
def test_moe_schemes(texts, row, expected):
    assert texts(MOE + row) == [f"moe t=4 d=256 i=128 e=8 top=2 {expected}"]


def test_a_scheme_we_lack_is_named_and_counted(read):
    int4 = moe_row("Silu", "bfloat16", "int4", "per_1x32")
    found = read(MOE + int4 + moe_row("Situv2", "bfloat16", "bfloat16", "No") + int4)
    assert not found.problems
    (weights, twice), (activation, once) = found.skipped.items()
    assert ("int4" in weights, twice, "situv2" in activation, once) == (True, 2, True, 1)
    assert found.first_skipped[activation].endswith("shapes.txt:3")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "not a shape table"),
        (bytes(range(1, 256)) * 9, "not a shape table"),
        (BF16.encode("utf-16"), "save it as UTF-8"),
        ('{"hidden_size": 1,\n"x"}', "bad JSON.*line 2"),
        ('{"a":' * 100_000, "bad JSON"),
        ("M,N,K,m\n", "appears twice"),
        (BF16 + "1,2,3,False,torch.bfloat16,torch.bfloat16,False,False,9\n", ":4: 9 cells under 8"),
    ],
    ids=range(7),
)
def test_what_is_no_shape_source_is_refused(read, content, cause):
    with pytest.raises(KernelpoolError, match=cause):
        read(content)


def test_a_time_may_have_a_decimal_comma_unless_that_could_be_thousands():
    assert [parse_time("us", text) for text in ("1.5", "1,5", "0,125", "")] == [1.5, 1.5, 0.125, 0]
    for text in ("1,250", "1,250.5", "nan", "-1"):
        with pytest.raises(KernelpoolError, match=f"us is '{text}'"):
            parse_time("us", text)


def test_sizes_may_be_divided_by_commas(read, texts):
    assert texts('op,sizes\ngemm,"m=1,n=2, k=3"') == ["gemm m=1 n=2 k=3"]
    with pytest.raises(KernelpoolError, match="k is '4,096'"):
        read('op,sizes\ngemm,"m=1 n=2 k=4,096"')


@pytest.mark.parametrize(("name", "advice"), [("Qwen/Qwen3-8B", "mean qwen3-8b"), (".", "no config.json")])
def test_a_name_that_is_no_source_gets_advice(name, advice):
    with pytest.raises(KernelpoolError, match=advice):
        read_problems([name])


def test_exported_text_stays_text_and_reads_back(tmp_path):
    cells = ["=1+1", "+x", "-x", "@x", "'=x", "a,b", 'a"b']
    text = format_table(["name"], ([cell] for cell in cells))
    assert not any(row[0].startswith(tuple("=+-@")) for row in csv.reader(text.splitlines()))
    (tmp_path / "t.csv").write_text(text)
    assert [row.cells["name"] for row in read_table(tmp_path / "t.csv", {"name"}.issubset, "name")] == cells


@pytest.fixture
def aiter_configs():
    if "KERNELPOOL_TEST_AITER" not in os.environ:
        pytest.skip("KERNELPOOL_TEST_AITER names no checkout of ROCm/aiter")
    return Path(os.environ["KERNELPOOL_TEST_AITER"], "aiter", "configs")


def test_every_aiter_table_is_read_or_refused_with_its_cause(aiter_configs):
    paths = sorted(aiter_configs.rglob("*.csv"))
    assert paths
    for path in paths:
        if "chunk_gdn" in path.name:
            with pytest.raises(KernelpoolError, match="delta rule"):
                read_problems([path])
            continue
        is_bare = path.name in {f"{model}_untuned_gemm.csv" for model in ("llama70B", "llama405B", "qwen32B")}
        found = read_problems([path], op="a8w8" if is_bare else None)
        has_rows = len(path.read_text().split()) > 1
        assert bool(found.problems or found.skipped) == has_rows, path


@pytest.mark.parametrize(
    ("model", "tp", "table"),
    [
        ("qwen3-235b-a22b-fp8", 4, "a8w8_blockscale_untuned_gemm_qwen3_235b"),
        ("qwen3-235b-a22b-fp8", 2, "a8w8_blockscale_untuned_gemm_qwen3_235b"),
        ("llama3-70b", 8, "llama70B_untuned_gemm_bf16"),
        ("llama3-405b", 8, "llama405B_untuned_gemm_bf16"),
        ("gpt-oss-120b", 8, "gptoss_bf16_untuned_gemm"),
    ],
)
def test_bundled_models_have_the_layers_that_aiter_lists(aiter_configs, model, tp, table):
    theirs = read_problems([aiter_configs / "model_configs" / f"{table}.csv"]).problems
    *ours, _logits = read_problems([model], tp=tp, tokens=[1]).problems
    layers = {(problem.n, problem.k) for problem in ours if problem.op == theirs[0].op}
    assert layers
    assert layers <= {(problem.n, problem.k) for problem in theirs}
