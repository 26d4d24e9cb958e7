import ctypes
import dataclasses
import random
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
import triton

from kernelpool.build import digest
from kernelpool.errors import ManifestError
from kernelpool.manifest.arguments import lay_out, pack_scalars
from kernelpool.manifest.expression import evaluate
from kernelpool.manifest.matcher import grid_of
from kernelpool.ops.dense_forms import FORMS
from kernelpool.pack.c.export import HEADER, SOURCE, export
from kernelpool.pack.c.expressions import Scope, string_of
from kernelpool.pack.c.problems import Interface
from kernelpool.pack.coverage import coverage
from kernelpool.problem import DTYPE_BYTES, ProblemError, parse_problem, problem_types
from kernelpool.runtime import catalogue
from kernelpool.runtime.op import op_named
from kernelpool.runtime.site import example_site
from kernelpool.store.archive import Archive, code_of
from kernelpool.store.winners import Winner
from kernelpool.target import Target

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")

H100 = Target("sm_90", "H100", 132)
BACKENDS = Path(triton.__file__).parent / "backends"
OK, INVALID_PROBLEM, INVALID_ARGUMENT, NO_KERNEL, SMALL_WORKSPACE, WRONG_DEVICE = range(6)
C_TYPES = {int: ctypes.c_int64, bool: ctypes.c_bool, str: ctypes.c_uint32, float: ctypes.c_double}
WORKSPACE = 1 << 50


class Record(ctypes.Structure):
    _fields_ = (("numbers", ctypes.c_uint * 7), ("buffer", ctypes.c_ubyte * 4096))


class Workspace(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("bytes", ctypes.c_size_t), ("is_prepared", ctypes.c_bool))


def written(archive, folder):
    for name, text in export(archive, note=pytest.fail).items():
        (folder / name).write_text(text)
    return folder / SOURCE


def gcc(*arguments):
    done = subprocess.run(["gcc", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:2000]


def loaded(folder, *sources):
    flags = ["-shared", "-fPIC", "-Wall", "-Werror", "-Wl,-Bsymbolic", f"-I{BACKENDS}/nvidia/include"]
    mock = Path(__file__).with_name("recording_cuda.c")
    gcc(*flags, *sources, mock, "-o", folder / "exported.so")
    return ctypes.CDLL(str(folder / "exported.so"))


class Exported:
    def __init__(self, path):
        self.archive, self.pack = Archive(path), ctypes.c_void_p()
        self.library = loaded(path.parent, written(self.archive, path.parent))
        self.library.kp_last_kernel.restype = ctypes.c_char_p
        assert self.library.kp_open(ctypes.byref(self.pack)) == OK

    def counter(self, name):
        return ctypes.c_int.in_dll(self.library, name)

    def call(self, problem, workspace=None, addresses=None, **changes):
        interface, facts = Interface(problem.op), example_site(problem, H100).facts
        given = inputs_of(interface, facts) | changes
        fields = [(name, C_TYPES[type(default)]) for name, default in interface.inputs.items()]
        kind = type("Problem", (ctypes.Structure,), {"_fields_": fields})
        value = kind(*(code_of(v) if isinstance(v, str) else v for v in given.values()))
        workspace = workspace or Workspace(WORKSPACE, 1 << 48, False)
        pointers = map(ctypes.c_void_p, (addresses or addresses_of(problem)).values())
        self.counter("record_count").value = 0
        function = getattr(self.library, interface.function)
        return function(self.pack, ctypes.byref(value), *pointers, ctypes.byref(workspace), None)

    @property
    def kernel(self):
        return self.library.kp_last_kernel().decode()


def inputs_of(interface, facts):
    sources = {"table_rows": "cos_sin.size0", "splits": "partial_map.size0", "keep": "keep_out"}
    sources |= {"partial_rows": "partial_out.size0", "out_rows": "out.size0"}
    return {name: facts[sources.get(name, name)] for name in interface.inputs}


def addresses_of(problem):
    facts, names = example_site(problem, H100).facts, op_named(problem.op).tensors
    return {name: (index + 1) << 40 if f"{name}.dtype" in facts else 0 for index, name in enumerate(names)}


def assert_launches_as_python_would(exported, problem):
    facts, addresses = example_site(problem, H100).facts, addresses_of(problem) | {"0": 0}
    kernel = exported.archive.table("sm_90", problem.op).kernel(exported.kernel)
    launches = [launch for launch in kernel.launches if all(grid_of(launch, facts))]
    assert exported.counter("record_count").value == len(launches)
    spaces, sizes = {}, {space.name: evaluate(space.bytes, facts) for space in kernel.workspace}
    for launch, record in zip(launches, (Record * 16).in_dll(exported.library, "records"), strict=False):
        wanted = pack_scalars(launch.args, facts)
        for arg, offset in zip(launch.args, lay_out(launch.args)[0], strict=True):
            if not arg.is_address:
                continue
            (found,) = struct.unpack_from("Q", record.buffer, offset)
            words = [spaces.setdefault(arg.value, found) if arg.value in sizes else addresses[arg.value]]
            if geometry := arg.tensor_map:
                words += [evaluate(size, facts) for size in reversed(geometry.shape)]
                words += [
                    evaluate(step, facts) * DTYPE_BYTES[geometry.dtype] for step in geometry.strides[::-1]
                ]
                if geometry.im2col:
                    words += [evaluate(number, facts) for number in geometry.im2col] + list(geometry.box[2:])
            struct.pack_into(f"{len(words)}q", wanted, offset, *words)
        shape = (launch.shared, launch.dependent, (*launch.cluster, 0)[0], len(wanted))
        assert tuple(record.numbers) == (*grid_of(launch, facts), *shape), problem
        assert bytes(record.buffer[: len(wanted)]) == wanted, problem
    end = WORKSPACE
    for start, size in sorted((start, sizes[name]) for name, start in spaces.items()):
        assert start >= end and start % 16 == 0
        end = start + size


@pytest.fixture(scope="module")
def general(hollow_pack, tmp_path_factory):
    return Exported(hollow_pack(tmp_path_factory.mktemp("c") / "general.pack", "sm_90"))


@pytest.mark.parametrize("op", sorted(problem_types()))
def test_c_chooses_and_launches_as_python_does(general, random_problems, op):
    for cover in coverage(general.archive, random_problems(op, 25), H100):
        problem = example_site(parse_problem(op, cover.sizes), H100).problem
        assert (general.call(problem), general.kernel) == (OK, cover.kernel), problem
        assert_launches_as_python_would(general, problem)


@pytest.mark.parametrize("op", sorted(problem_types()))
def test_a_form_has_the_checks_and_the_facts_of_its_op(op):
    interface, choose, agreed = Interface(op), random.Random(op), 0
    own = [name for name in interface.inputs if name not in FORMS[op].extras]
    for _ in range(150):
        sample = choose.choice(op_named(op).samples)
        fields = {name: value for name, value in sample.values.items() if name not in interface.constants}
        for name in choose.sample(own, 2):
            options = (False, True) if type(fields[name]) is bool else (2, 3, 32, 64)
            fields[name] = choose.choice(sample.choices.get(name, options))
        try:
            site = example_site(type(sample)(**fields), H100)
        except ProblemError:
            site = None
        extras = inputs_of(interface, (site or example_site(sample, H100)).facts)
        facts = extras | interface.constants | fields
        for name, value in interface.steps:
            if "." not in name or facts.get(f"{name.partition('.')[0]}.present", True):
                facts[name] = evaluate(value, facts)
        assert all(evaluate(rule, facts) for rule in FORMS[op].rules) == bool(site), fields
        if site and site.problem == type(sample)(**fields):  # a tiny example may bind as a simpler problem
            shapeless = tuple(f"{name}.s" for name, dense in FORMS[op].tensors.items() if not dense.shape)
            wanted = {
                n: v for n, v in site.facts.items() if not n.startswith((*shapeless, "arch", "vendor", "cus"))
            }
            assert {name: facts.get(name) for name in wanted} == wanted, fields
            agreed += 1
    assert agreed > 20


@pytest.mark.parametrize("is_private", [False, True])
def test_c_serves_the_winners(hollow_pack, tmp_path, is_private):
    winners = []
    for index, (tokens, cus) in enumerate([(16, 132), (24, 132), (64, 132), (20, 114), (500, 114)]):
        problem = parse_problem("rope", f"b=1 t={tokens} hq=3 hk=1 d=128")
        kernel = catalogue.kernels_for(problem, H100)[index]
        winners.append(Winner(Target("sm_90", "H100", cus), problem, kernel.name, digest(kernel)))
    exported = Exported(hollow_pack(tmp_path / "p", "sm_90", [], winners, is_private, ops=()))
    for tokens in (7, 8, 16, 17, 20, 24, 25, 64, 128, 129, 250, 500, 1001):
        problem = dataclasses.replace(winners[0].problem, t=tokens)
        (cover,) = coverage(exported.archive, [problem], H100)
        assert (exported.call(problem), exported.kernel) == (OK, cover.kernel)
        assert (cover.cover == "winner") == (tokens in (16, 24, 64, 500) or (is_private and tokens == 20))


def test_c_encodes_the_windows_of_a_convolution(hollow_pack, tmp_path):
    problem = parse_problem("conv", "n=8 c=128 h=28 k=256 r=3 rw=2 s=2 sw=3 padw=4")
    exported = Exported(hollow_pack(tmp_path / "p", "sm_90", [problem], ops=()))
    assert exported.call(problem) == OK and exported.kernel.startswith("conv.im2col")
    assert_launches_as_python_would(exported, problem)


def test_errors_are_codes_and_launch_nothing(general):
    problem = parse_problem("moe", "t=300 d=256 i=128 e=8 top=2")
    addresses = addresses_of(problem)
    cases = [
        (INVALID_PROBLEM, {"t": 0}),
        (INVALID_PROBLEM, {"d": 1 << 62}),
        (INVALID_PROBLEM, {"act": "relu"}),
        (INVALID_ARGUMENT, {"addresses": addresses | {"x": 0}}),
        (INVALID_ARGUMENT, {"addresses": addresses | {"x": addresses["x"] + 2}}),
        (INVALID_ARGUMENT, {"addresses": addresses | {"bias1": 256}}),
        (NO_KERNEL, {"act": "gelu", "weight_first": True}),
        (SMALL_WORKSPACE, {"workspace": Workspace(WORKSPACE, 1000, False)}),
    ]
    for status, changes in cases:
        assert general.call(problem, **changes) == status, changes
        assert general.counter("record_count").value == 0
    general.counter("major").value = 8
    assert general.library.kp_open(ctypes.byref(ctypes.c_void_p())) == WRONG_DEVICE


def test_counters_are_zeroed_once_but_in_every_capture(general, random_problems):
    def has_counters(cover):
        spaces = general.archive.table("sm_90", cover.op).kernel(cover.kernel).workspace
        return {space.starts for space in spaces} - {"any"} == {"kept_zero"}

    problems = [problem for op in ("gemm", "a16w4", "moe") for problem in random_problems(op, 10)]
    cover = next(filter(has_counters, coverage(general.archive, problems, H100)))
    workspace, zeroings = Workspace(WORKSPACE, 1 << 48, False), []
    for capturing in (1, 1, 0, 0, 1):
        general.counter("capturing").value, general.counter("zeroings").value = capturing, 0
        assert general.call(parse_problem(cover.op, cover.sizes), workspace) == OK
        zeroings.append(general.counter("zeroings").value)
    assert zeroings == [1, 1, 1, 0, 0]


def test_expressions_and_text_mean_the_same_in_c(hollow_pack, tmp_path):
    choose, text = random.Random(0), bytes(range(1, 256)) + b'"; */ ??/ \\0'

    def expression(depth):
        if not depth:
            return choose.choice(["a", "b", "-3", "0", "7", "16"])
        forms = ["({} + {})", "({} - {})", "({} * {})", "({} // {})", "({} % {})", "({} >> {})", "({} & {})"]
        forms += [
            "cdiv({}, {})",
            "min({}, {}, 5)",
            "max({}, {})",
            "log2({})",
            "next_pow2({})",
            "(1 << {} % 9)",
        ]
        forms += ["({} < {} <= 7)", "({} and {})", "(not {} or {})", "({} if {} else {})", "({} in ({}, 0))"]
        return choose.choice(forms).format(*(expression(depth - 1) for _ in range(3)))

    texts, scope = [expression(3) for _ in range(200)], Scope(variables={"a": int, "b": int})
    source = written(Archive(hollow_pack(tmp_path / "p", "sm_90", ops=["rope"])), tmp_path)
    cases = "".join(f"case {i}: *value = {scope.c(text)}; break;\n" for i, text in enumerate(texts))
    source.write_text(f"""{source.read_text()}
        #pragma GCC diagnostic ignored "-Wbool-compare"
        #pragma GCC diagnostic ignored "-Wtautological-compare"
        const char text[] = {string_of(text)};
        int evaluate(int which, int a, int b, int64_t *value) {{
            struct {{ int64_t a_, b_; }} facts = {{a, b}}, *f = &facts;
            int bad = 0;
            switch (which) {{ {cases} }}
            return bad;
        }}""")
    library, value = loaded(tmp_path, source), ctypes.c_int64()
    assert (ctypes.c_char * len(text)).in_dll(library, "text").raw == text
    for index, text in enumerate(texts):
        a, b = choose.randint(-40, 40), choose.randint(-9, 9)
        try:
            wanted = evaluate(text, {"a": a, "b": b})
        except ManifestError:
            continue
        assert (library.evaluate(index, a, b, ctypes.byref(value)), value.value) == (0, wanted), (text, a, b)


@pytest.mark.parametrize("language", ["c", "c++"])
@pytest.mark.parametrize(("target", "backend"), [("gfx942", "amd"), ("sm_90", "nvidia")])
def test_it_compiles_against_the_vendors_headers(hollow_pack, tmp_path, target, backend, language):
    source = written(Archive(hollow_pack(tmp_path / "p", target, ops=["gemm", "conv", "moe"])), tmp_path)
    example = [Path(__file__).parents[2] / "examples/c/main.c"] * (backend == "nvidia")
    flags = ["-fsyntax-only", "-Wall", "-Werror", f"-I{tmp_path}", "-isystem", BACKENDS / backend / "include"]
    gcc("-x", language, *flags, source, *example)
    assert "kp_fused_moe_workspace" in (tmp_path / HEADER).read_text()


@pytest.mark.gpu
def test_the_example_runs(command, tmp_path):
    import torch

    if torch.version.hip:
        pytest.skip("the example is written for CUDA")
    (tmp_path / "shapes.csv").write_text(
        "op,sizes\ngemm,m=16 n=2048 k=4096\nconv,n=8 c=96 h=28 k=96 r=3 g=96\n"
    )
    arch = "sm_{}{}".format(*torch.cuda.get_device_capability())
    command("pack", "build", tmp_path / "shapes.csv", "--listed-ops", "--target", arch, "-o", tmp_path / "p")
    command("pack", "export-c", tmp_path / "p", "-o", tmp_path)
    sources = [tmp_path / SOURCE, Path(__file__).parents[2] / "examples/c/main.c"]
    flags = ["-O2", f"-I{tmp_path}", f"-I{BACKENDS}/nvidia/include", "-l:libcuda.so.1", "-lm"]
    gcc(*sources, *flags, "-o", tmp_path / "main")
    assert subprocess.run([tmp_path / "main"], capture_output=True, text=True).stdout.count(": 0 wrong") == 5
