import dataclasses
import hashlib
import json
import random
import zipfile

import pytest

import kernelpool as kp
from kernelpool.build import digest
from kernelpool.errors import KernelpoolError, KernelpoolWarning
from kernelpool.manifest import Manifest
from kernelpool.ops.general_problems import GENERAL
from kernelpool.pack import PackError, selection, verify, writer
from kernelpool.pack.contents import groups
from kernelpool.pack.coverage import coverage
from kernelpool.pack.targets import wanted_targets
from kernelpool.problem import parse_problem, problem_types
from kernelpool.runtime import catalogue, packs
from kernelpool.runtime.amd_identity import target_named
from kernelpool.runtime.choose import built_for, choices, competitors
from kernelpool.runtime.settings import Settings
from kernelpool.runtime.site import example_site
from kernelpool.store import archive as pack_format
from kernelpool.store import winners
from kernelpool.store.archive import INDEX, Archive
from kernelpool.store.winners import Winner

MI300X, MI300A = target_named("MI300X"), target_named("MI300A")
LISTED = parse_problem("rope", "b=1 t=1237 hq=3 hk=1 d=128")
ROPE = """
    def rope(tokens, size):
        q, weight = torch.randn(1, tokens, 3, size).bfloat16(), torch.ones(size).bfloat16()
        arguments = q, q[:, :, :1].clone(), weight, weight, torch.rand(tokens, size)
        wanted = kp.qk_norm_rope(*arguments)
        with kp.emulate("gfx942"):
            torch.testing.assert_close(kp.qk_norm_rope(*arguments), wanted, atol=0.05, rtol=0.02)
            print(kp.explain(kp.qk_norm_rope, *arguments).kernel)
"""


def winner_of(problem, target, place):
    kernel = catalogue.kernels_for(problem, target)[place]
    return Winner(target, problem, kernel.name, digest(kernel))


def served(problem, target=MI300X, **settings):
    return next(choices(example_site(problem, target), Settings(**settings)))


def rewritten(source, path, change):
    """A copy with changed members, each filed under its true checksum, so that only deeper checks object."""
    with zipfile.ZipFile(source) as old:
        members = {name: old.read(name) for name in old.namelist()}
    members = {name: change(content) for name, content in members.items()}
    while stale := [n for n, text in members.items() if n not in (INDEX, hashlib.sha256(text).hexdigest())]:
        before, after = stale[0], hashlib.sha256(members[stale[0]]).hexdigest()
        members[after] = members.pop(before)
        members = {name: text.replace(before.encode(), after.encode()) for name, text in members.items()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name, content in members.items():
            new.writestr(name, content)
    return path


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    return tmp_path_factory.mktemp("packs") / "rope.pack"


@pytest.fixture
def pack(built):
    """Real gfx942 binaries."""
    if not built.exists():
        drafts = selection.select(wanted_targets(["gfx942"]), [LISTED], [], candidates=3, ops=())
        writer.write(built, drafts, writer.compile_all(drafts, jobs=1))
    return built


@pytest.mark.parametrize("arch", ["sm_90", "gfx950"])
def test_general_kernels_take_any_shape_of_every_op(hollow_pack, random_problems, tmp_path, arch):
    assert GENERAL.keys() == problem_types().keys()
    (want,) = wanted_targets([arch])
    problems = [problem for op in GENERAL for problem in random_problems(op, 15)]
    problems += [dataclasses.replace(problem, sliced=True) for problem in problems[::3]]
    covers = coverage(Archive(hollow_pack(tmp_path / "p", arch)), problems, want.target)
    assert [cover for cover in covers if cover.cover != "general"] == []


def test_it_serves_listed_and_unlisted_shapes_with_no_triton_and_no_home(pack, without_triton, monkeypatch):
    pytest.importorskip("rocm")
    monkeypatch.setenv("KERNELPOOL_PACKS", str(pack))
    monkeypatch.setenv("KERNELPOOL_HOME", str(pack / "cannot be made"))
    imports = "    [getattr(kp, name) for name in kp.ops.PUBLIC]"
    kernels = without_triton(f"{ROPE}\n    rope(1237, 128), rope(3, 64), rope(2, 10)\n{imports}").split()
    assert [name.partition(":")[0] for name in kernels] == ["rope.whole", "rope.whole", "rope.looped"]


def test_callables_need_no_triton(without_triton):
    without_triton("""
        from kernelpool.problem import problem_types
        from kernelpool.runtime.op import Data, op_named
        from kernelpool.dispatch import cold
        from kernelpool.runtime.plan import run_plan
        for op in map(op_named, problem_types()):
            for call in (op.example(sample, Data("cpu")) for sample in op.samples):
                run_plan(cold.plan_for(op, call)[0], call)
    """)


def test_strict_mode_refuses_to_compile(pack):
    kp.load_pack(pack, strict=True)
    with pytest.raises(KernelpoolError, match=r"no pack has a kernel for reduce .* strict mode"):
        served(parse_problem("reduce", "b=1 s=2 h=1 d=64"))
    with pytest.raises(KernelpoolError, match="strict mode"):
        served(LISTED, forced=(f"{served(LISTED).kernel.name}:rest=8",))
    assert served(LISTED, forced=("looped",)).kernel.images
    assert served(parse_problem("gemm", "m=1 n=64 k=64")).kernel.name == "gemm.vendor"


def test_what_a_pack_lacks_is_compiled(pack):
    kp.load_pack(pack)
    assert type(served(parse_problem("reduce", "b=1 s=2 h=1 d=64")).kernel) is Manifest


def test_only_packed_kernels_race_and_their_winner_serves_later(pack, without_triton):
    kp.load_pack(pack)
    rivals = competitors(example_site(LISTED, MI300X))
    assert len(rivals) >= 3 and all(kernel.images for kernel in rivals)
    challenger = next(k for k in rivals if k.family == "whole" and k.name != served(LISTED).kernel.name)
    winners.record([Winner(MI300X, LISTED, challenger.name, digest(challenger))])
    assert without_triton(f"{ROPE}\n    kp.load_pack({str(pack)!r})\n    rope(1237, 128)").split() == [
        challenger.name
    ]


def test_the_bundled_pack_spares_a_compile(pack, monkeypatch, tmp_path):
    monkeypatch.setattr(packs, "BUNDLED_PACK", pack)
    monkeypatch.setattr("kernelpool.build.cache.lookup", lambda key: None)
    monkeypatch.setattr("kernelpool.build.built.Unit.compile", lambda unit: pytest.fail("it was compiled"))
    assert built_for(served(LISTED).kernel, MI300X).images


def test_a_bare_architecture_takes_the_winners_of_every_sku(hollow_pack, tmp_path):
    won = [winner_of(LISTED, MI300X, 2), winner_of(LISTED, MI300A, 3)]
    stale, notes = dataclasses.replace(won[0], problem=dataclasses.replace(LISTED, t=5), digest="0"), []
    kp.load_pack(hollow_pack(tmp_path / "all", "gfx942", [], [*won, stale], ops=(), note=notes.append))
    assert [served(LISTED, winner.target).kernel.name for winner in won] == [w.kernel for w in won]
    assert not served(LISTED).is_miss and packs.has_winner(LISTED, MI300A)
    assert served(dataclasses.replace(LISTED, t=1000)).kernel.name == won[0].kernel
    assert notes == [f"left out the winner for {stale.problem} on {MI300X}: the kernel has changed"]
    assert [g.winners for g in groups(Archive(hollow_pack(tmp_path / "one", "MI300A", [], won, ops=())))] == [
        1
    ]


def test_a_listed_shape_takes_the_nearest_larger_of_many_winners():
    won = [
        winner_of(dataclasses.replace(LISTED, t=t), MI300X, 2 + (t == 1240)) for t in range(1000, 1500, 10)
    ]
    (draft,) = selection.select(wanted_targets(["MI300X"]), [LISTED, won[3].problem], won, ops=()).values()
    assert draft.rows[LISTED, MI300X].kernels[0] == won[24].kernel != won[23].kernel
    assert sum(row.is_winner for row in draft.rows.values()) == len(won)


def test_a_callable_winner_has_its_best_binary_beside_it(hollow_pack, tmp_path):
    problem = parse_problem("gemm", "m=4 n=512 k=512")
    binary, vendor = winner_of(problem, MI300X, 1), catalogue.find("gemm.vendor")
    won = Winner(
        MI300X,
        problem,
        vendor.name,
        digest(vendor),
        best_binary=binary.kernel,
        best_binary_digest=binary.digest,
    )
    kp.load_pack(path := hollow_pack(tmp_path / "p", "gfx942", [], [won], ops=()))
    assert served(problem).kernel.name == "gemm.vendor"
    assert [cover.kernel for cover in coverage(Archive(path), [problem], MI300X)] == [binary.kernel]


def test_a_foreign_winner_serves_where_it_was_never_registered(hollow_pack, tmp_path):
    theirs = dataclasses.replace(
        catalogue.find("rope.looped:dtype=bf16"), name="rope.theirs", origin="elsewhere"
    )
    catalogue.enter(theirs)
    path = hollow_pack(
        tmp_path / "p", "gfx942", [], [Winner(MI300X, LISTED, theirs.name, digest(theirs))], ops=()
    )
    catalogue._foreign.clear()
    kp.load_pack(path, strict=True)
    assert served(LISTED).kernel.name == "rope.theirs"
    assert served(dataclasses.replace(LISTED, t=1236)).kernel.is_built_in
    assert served(dataclasses.replace(LISTED, t=9), forced=("theirs",)).kernel.origin == "elsewhere"
    assert [group.origin for group in groups(Archive(path))] == ["elsewhere", "kernelpool"]


def test_a_foreign_candidate_races_but_does_not_serve(hollow_pack, tmp_path):
    catalogue.enter(
        dataclasses.replace(catalogue.find("rope.looped:dtype=bf16"), name="rope.theirs", origin="x")
    )
    kp.load_pack(hollow_pack(tmp_path / "p", "gfx942", [LISTED], ops=()))
    catalogue._foreign.clear()
    site = example_site(LISTED, MI300X)
    assert "rope.theirs" in {kernel.name for kernel in competitors(site)}
    assert "rope.theirs" not in {choice.kernel.name for choice in choices(site, Settings())}


def test_a_private_pack_has_its_winners_but_not_their_sizes(hollow_pack, tmp_path):
    won = winner_of(LISTED, MI300X, 3)
    for is_private in (False, True):
        archive = Archive(hollow_pack(tmp_path / "p", "gfx942", [LISTED], [won], is_private, ops=()))
        assert (
            any(b"t=1237" in (text := archive.read(m)) or b":1237," in text for m in archive.members)
            != is_private
        )
        assert [(c.cover, c.kernel) for c in coverage(archive, [LISTED], MI300X)] == [("winner", won.kernel)]


def test_the_command_gives_the_same_bytes_for_the_same_inputs(pack, command, tmp_path):
    shapes, again = tmp_path / "shapes.csv", tmp_path / "again.pack"
    shapes.write_text(f"op,sizes\nrope,{LISTED.sizes}\n")
    command("pack", "build", shapes, shapes, "--listed-ops", "--target", "gfx942,gfx942", "-o", again)
    assert again.read_bytes() == pack.read_bytes()
    (group,) = json.loads(command("pack", "list", again, "--json").stdout)
    assert (group["target"], group["op"], group["listed"]) == ("gfx942", "rope", 1)
    assert "is not a pack" in command("pack", "build", "--target", "gfx942", "-o", shapes, fails=True).stderr
    shapes.write_text(f"op,sizes\nrope,{LISTED.sizes}\nrope,b=1 t=1 hq=1 hk=1 d=2\nreduce,b=1 s=1 h=1 d=1\n")
    report = json.loads(command("pack", "verify", again, shapes, "--json", fails=True).stdout)
    assert [row["cover"] for row in report["coverage"]] == ["listed", "general", "none"]


def test_the_gate_passes_a_sound_pack_and_catches_a_wrong_manifest(pack, tmp_path):
    pytest.importorskip("rocm")
    assert {result.verdict for result in verify.gate_all(Archive(pack), [MI300X])} == {"passed"}
    wrong = Archive(
        rewritten(pack, tmp_path / "p", lambda content: content.replace(b'"value":"eps"', b'"value":"9"'))
    )
    assert verify.check(wrong)
    assert next(verify.gate_all(wrong, [MI300X])).verdict == "wrong"


def test_a_pack_for_another_target(pack, monkeypatch):
    pytest.importorskip("rocm")
    with (
        kp.emulate("gfx950"),
        pytest.raises(PackError, match="has kernels for gfx942, and the GPU is gfx950"),
    ):
        kp.load_pack(pack)
    monkeypatch.setenv("KERNELPOOL_PACKS", str(pack))
    with pytest.warns(KernelpoolWarning, match="it is not used"):
        assert type(served(LISTED, target_named("gfx950")).kernel) is Manifest


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'{"format"', b"[" * 100_000, "damaged"),
        (b'"gfx942":', b'"gfx950":', "a binary for gfx942 is filed under gfx950"),
        (b'"type":"fp32"', b'"type":"fp64"', "argument sizes.eps"),
        (b'"value":"eps"', b'"value":"open(1)"', "not allowed"),
        (b'"rope":', b'"Rope":', "there is no op 'Rope'"),
        (b'"rows":{"', b'"rows":{"x', "is not a key"),
        (b'"rules":[', b'"rules":[1,', "damaged"),
    ],
)
def test_changed_contents_are_named(pack, tmp_path, old, new, message):
    with pytest.raises(PackError, match=message):
        verify.check(Archive(rewritten(pack, tmp_path / "p", lambda content: content.replace(old, new))))


def test_damage_anywhere_is_refused_or_harmless(pack, tmp_path):
    whole, choose, path = pack.read_bytes(), random.Random(0), tmp_path / "p"
    wanted = Archive(pack).table("gfx942", "rope")
    for trial in range(120):
        at = choose.randrange(len(whole)) if trial % 2 else len(whole) - 1 - choose.randrange(2000)
        path.write_bytes(
            whole[:at] + (bytes([whole[at] ^ 1 << trial % 8]) + whole[at + 1 :] if trial % 5 else b"")
        )
        try:
            table = Archive(path).table("gfx942", "rope")
            assert list(map(table.kernel, table.names)) == list(map(wanted.kernel, wanted.names))
        except PackError as error:
            assert str(path) in str(error)


def test_members_are_not_trusted(pack, tmp_path, monkeypatch):
    path = rewritten(pack, tmp_path / "p", lambda content: content)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("../escaped", b"")
    with pytest.raises(PackError, match="nothing refers to it"):
        verify.check(Archive(path))
    monkeypatch.setattr(pack_format, "MOST_MEMBER_BYTES", 1000)
    with pytest.raises(PackError, match="larger than the limit"):
        verify.check(Archive(pack))


@pytest.mark.gpu
def test_a_race_on_first_use_needs_no_triton(command, without_triton, tmp_path):
    from kernelpool.runtime.device import best_devices

    (tmp_path / "shapes.csv").write_text("op,sizes\nrope,b=1 t=64 hq=3 hk=3 d=128\n")
    target = best_devices()[0].target
    command(
        "pack",
        "build",
        tmp_path / "shapes.csv",
        "--listed-ops",
        "--target",
        target.arch,
        "-o",
        tmp_path / "p",
    )
    script = f"""
        kp.load_pack({str(tmp_path / "p")!r}, strict=True)
        q, weight = torch.randn(1, 64, 3, 128).cuda().bfloat16(), torch.ones(128).cuda().bfloat16()
        arguments = q, q, weight, weight, torch.rand(64, 128).cuda()
        with kp.tuning(IS_TUNING):
            kp.qk_norm_rope(*arguments)
        print(kp.explain(kp.qk_norm_rope, *arguments).reason)
    """
    for is_tuning in (True, False):
        assert without_triton(script.replace("IS_TUNING", str(is_tuning))).startswith("the winner for")
