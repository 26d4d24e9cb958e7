import json
import random
import subprocess
import sys
import tracemalloc

import pytest

from kernelpool.errors import KernelpoolError
from kernelpool.shapes import logs

MISS = "[aiter] shape is {}, not found tuned config in {}, will use default config!"
HIPBLASLT = (
    "hipblaslt-bench --api_method c -m 64 -n 8 -k 32 --lda 32 --ldb 32 --ldc 64 --ldd 64  --alpha 1.000000 "
    "--beta 0.000000 --transA T --transB N --batch_count 1  --a_type bf16_r --b_type bf16_r --c_type bf16_r "
    "--d_type bf16_r --compute_type f32_r --solution_index -7 --activation_type none"
)
HIPBLASLT_FP8 = HIPBLASLT.replace("a_type bf16", "a_type f8_fnuz").replace("b_type bf16", "b_type f8_fnuz")
MIOPEN = (
    "MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver convbfp16 -n 2 -c 8 -H 12 -W 12 -k 16 "
    "-y 3 -x 3 -p 1 -q 1 -u 1 -v 1 -l 1 -j 1 -m conv -g 4 -F 1 -t 1"
)
MOE_KEY = (
    "8, 512, 256, 16, 2, {}, 'torch.bfloat16', 'torch.int8', 'torch.int8', 'QuantType.per_Token', True, False"
)
SCALED = "ScaledGemmTunableOp_Float8_e4m3fn_Float8_e4m3fn_Half_TN,tn_64_8_32_ld_32_32_64"
LINES = {
    MISS.format("M:3, N:256, K:128", "/a4w4/a8w8_blockscale_tuned_gemm.csv"): "blockscale m=3 n=256 k=128",
    MISS.format("M:3, N:256, K:128", "/x/a4w4_blockscale_tuned_gemm.csv"): "a4w4 m=3 n=256 k=128",
    MISS.format("M:3, N:4, K:5, q_dtype_w:torch.int8", "/x/mine.csv"): "a8w8 m=3 n=4 k=5 q=int8",
    MISS.format("B:2, M:3, N:4, K:5", "CKGEMM"): "a8w8 m=3 n=4 k=5 b=2 q=int8",
    MISS.format("B:2, M:3, N:4, K:5 dtype is bf16", "CKGEMM"): "gemm m=3 n=4 k=5 b=2",
    MISS.format(
        "M:3, N:4, K:5 dtype='torch.float16' otype='torch.float32' bias=True, "
        "scaleAB=False, bpreshuffle=False",
        "/x/bf16_tuned_gemm.csv",
    ): "gemm m=3 n=4 k=5 dtype=fp16 out=fp32 bias=1",
    f"[fused_moe] using 2stage default for ('gfx942', 304, {MOE_KEY.format('<ActivationType.Gelu: 1>')}) ": (
        "moe t=8 d=512 i=256 e=16 top=2 q=int8 act=gelu"
    ),
    f"[aiter] [fused_moe] using 1stage xbf16 default for ({MOE_KEY.format(repr('ActivationType.Silu'))})": (
        "moe t=8 d=512 i=256 e=16 top=2 q=int8"
    ),
    "GemmTunableOp_Half_TN,tn_64_8_32,Gemm_Rocblas_1,0.01": "gemm m=8 n=64 k=32 dtype=fp16",
    "GemmTunableOp_tf32_NT,nt_64_8_32_ld_64_8_64": "gemm m=8 n=64 k=32 dtype=fp32 transposed=xw",
    "GemmAndBiasTunableOp_BFloat16_TN,tn_64_8_32_ld_32_33_64": "gemm m=8 n=64 k=32 bias=1 sliced=1",
    "GemmStridedBatchedTunableOp_BFloat16_NN,nn_6_8_3_B_5_ld_6_3_6": "gemm m=8 n=6 k=3 b=5 transposed=w",
    '"GEMMTUNABLEOP_BFLOAT16_TN" ; "TN_64_9_32"': "gemm m=9 n=64 k=32",
    f"{SCALED}_rw_1_bias_Half": "a8w8 m=8 n=64 k=32 out=fp16 bias=1",
    f"{SCALED}_rw_0_bias_None": "a8w8 m=8 n=64 k=32 out=fp16 per_tensor=xw",
    HIPBLASLT: "gemm m=8 n=64 k=32",
    HIPBLASLT.replace("--alpha", "\\\n  --bias_vector --alpha"): "gemm m=8 n=64 k=32 bias=1",
    f"{HIPBLASLT_FP8} --scaleA 2 --scaleB 1": "a8w8 m=8 n=64 k=32 q=fp8fnuz per_tensor=x",
    f"{HIPBLASLT_FP8} --scaleA --scaleB": "a8w8 m=8 n=64 k=32 q=fp8fnuz per_tensor=xw",
    MIOPEN: "conv n=2 c=8 h=12 k=16 r=3 g=4 layout=nchw",
    f"{MIOPEN} --in_layout NHWC --fil_layout NHWC -W 20 -x 5 -q 0 -v 2 -l 2 -F 0": (
        "conv n=2 c=8 h=12 k=16 r=3 g=4 d=2 w=20 rw=5 sw=2 padw=0 dw=1"
    ),
}
NOISE = [
    "Validator,PT_VERSION,2.11.0",
    "INFO Capturing graphs: 100%|██████| İstanbul",
    "PYTORCH_TUNABLEOP_ENABLED=1 writes tunableop_untuned0.csv; see hipblaslt-bench and MIOpenDriver",
    f"[aiter] [fused_moe] using 2stage (kernelName1='a', kernelName2='b') for ({MOE_KEY})",
    '{"level": "info"}',
    "",
]


@pytest.mark.parametrize("line", LINES, ids=LINES.values())
def test_a_line_gives_its_problem(texts, line):
    assert texts(line) == texts(line.replace(" ", "\xa0").replace("\n\xa0\xa0", "\n")) == [LINES[line]]


@pytest.mark.parametrize("seed", range(5))
def test_formats_mix_among_other_lines_and_bytes(texts, seed):
    chance = random.Random(seed)
    lines = [f"(Wörker İ pid={chance.randrange(99)}) {line}" for line in [*LINES] * 3] + NOISE * 20
    chance.shuffle(lines)
    content = b"\xff\n".join([NOISE[seed].encode(), "\r\n".join(lines).encode()])
    assert sorted(texts(content)) == sorted(LINES.values())


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"{MIOPEN} -F 6", "backward"),
        (f"{MIOPEN} -m trans", "transposed"),
        (f"{MIOPEN} --spatial_dim 3", "not 2-D"),
        (MIOPEN.replace("convbfp16", "bnormfp16"), "bnormfp16"),
        (MIOPEN.partition("-k")[0], "unreadable MIOpen line"),
        (f"{HIPBLASLT} --beta 1.000000", "beta"),
        (f"{HIPBLASLT} --activation_type gelu", "activation"),
        (f"{HIPBLASLT} --grouped_gemm", "grouped_gemm"),
        (f"{HIPBLASLT_FP8} --scaleA 3 --scaleB 3", "block scales"),
        (HIPBLASLT.replace("-n 8", "-n 8.5"), "n is '8.5'"),
        (HIPBLASLT[:90], "unreadable hipBLASLt line"),
        (SCALED.replace("e4m3fn", "e5m2"), "e5m2"),
        ("GemmTunableOp_Half_TN,tn_64_8_32.5", "unreadable TunableOp line"),
        ("GemmTunableOp_c10::complex<float>_TN,tn_64_8_32", "complex"),
    ],
)
def test_other_entries_are_named_and_counted(read, line, cause):
    found = read(f"starting\n{line}\n{line}\n")
    ((named, count),) = found.skipped.items()
    assert (cause in named, count, found.problems) == (True, 2, [])
    assert found.first_skipped[named].endswith(":2")


def test_a_miss_in_an_unknown_table_needs_the_op(read, texts):
    log = "\n".join(MISS.format("M:1, N:32, K:64", table) for table in ("a4w4.csv", "mine.csv"))
    with pytest.raises(KernelpoolError, match=r":2: .*give --op"):
        read(log)
    assert texts(log, op="blockscale") == ["a4w4 m=1 n=32 k=64", "blockscale m=1 n=32 k=64"]


def test_a_repeated_entry_is_read_once_whatever_else_its_json_record_holds(texts, monkeypatch):
    reads, add = [], logs._add
    monkeypatch.setattr(logs, "_add", lambda *arguments: reads.append(arguments) or add(*arguments))
    entries = {line: problem for line, problem in LINES.items() if not {'"', "\n"} & set(line)}
    records = (json.dumps({"log": f"{line}\n", "time": time}) for time in range(3) for line in entries)
    assert texts("\n".join(records)) == list(entries.values())
    assert len(reads) == len(entries)


def test_a_log_streams(texts):
    content = (f"{HIPBLASLT}\n" * 50_000).encode()
    tracemalloc.start()
    try:
        assert texts(content) == [LINES[HIPBLASLT]]
        assert tracemalloc.get_traced_memory()[1] < len(content) / 10
    finally:
        tracemalloc.stop()


def test_the_command_reads_a_pipe_without_torch():
    command = [sys.executable, "-X", "importtime", "-m", "kernelpool", "shapes", "/dev/stdin"]
    done = subprocess.run(command, input=f"{HIPBLASLT}\n{MIOPEN} -F 2\n", capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "op,sizes\ngemm,m=8 n=64 k=32\n")
    assert "skipped 1, the first at /dev/stdin:2: a backward convolution" in done.stderr
    assert " torch\n" not in done.stderr
