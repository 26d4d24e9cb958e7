import json


def test_a_failing_step_is_reported_and_the_later_ones_still_run(command, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/test_card.py").write_text(
        "import pytest\n@pytest.mark.gpu\ndef test_card(): assert 1 == 2\ndef test_other(): pass\n"
    )
    shapes, output = tmp_path / "shapes.csv", tmp_path / "report.json"
    shapes.write_text("op,sizes\ngemm,m=4 n=32 k=64\n")
    done = command("report", shapes, "-o", output, "--tests", tmp_path / "tests", fails=True)
    assert "tests failed" in done.stderr
    assert str(tmp_path) + "/" not in output.read_text()
    steps = json.loads(output.read_text())["steps"]
    assert {name: step["status"] for name, step in steps.items()} == {
        "info": 0,
        "tests": 1,
        "tune": 0,
        "bench": 0,
        "winners": 0,
    }
    assert "1 failed, 1 deselected" in steps["tests"]["output"]
    assert [row["sizes"] for row in steps["bench"]["output"]["rows"]] == ["m=4 n=32 k=64"]
    assert "m=4 n=32 k=64" in steps["winners"]["output"]


def test_bad_paths_are_refused_before_anything_runs(command, tmp_path):
    output = tmp_path / "report.json"
    assert "is a folder" in command("report", "-o", tmp_path, fails=True).stderr
    assert "--tests" in command("report", "-o", output, "--tests", tmp_path / "none", fails=True).stderr
    assert "none.csv" in command("report", tmp_path / "none.csv", "-o", output, fails=True).stderr
    assert not output.exists()
