import runpy
import zipfile
from pathlib import Path

CHECK = runpy.run_path(Path(__file__).parents[2] / "release/check_wheel.py")


def test_a_wheel_must_have_every_op_for_every_target(hollow_pack, tmp_path, monkeypatch):
    monkeypatch.setattr(CHECK["verify"], "check", lambda archive: 0)
    with zipfile.ZipFile(wheel := tmp_path / "kernelpool.whl", "w"):
        pass
    assert CHECK["faults_of"](wheel, ["sm_90"]) == ["it has no pack"]
    with zipfile.ZipFile(wheel, "w") as contents:
        contents.write(hollow_pack(tmp_path / "p", "sm_90", ops=["rope"]), CHECK["MEMBER"])
    faults = CHECK["faults_of"](wheel, ["sm_90", "gfx950"])
    assert {"its pack has no gemm for sm_90", "its pack has no rope for gfx950"} <= set(faults)
    assert "its pack has no rope for sm_90" not in faults
