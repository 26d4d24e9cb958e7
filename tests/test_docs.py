"""The manual's Python examples run, page by page, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def program_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))


def needs_gpu(page):
    return re.search(r'device="cuda"|\.cuda\(\)', program_of(page))


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=str(page.relative_to(ROOT)), marks=[pytest.mark.gpu] if needs_gpu(page) else [])
        for page in PAGES
        if program_of(page)
    ],
)
def test_examples_run(page, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "page.py").write_text(program_of(page))
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_links_lead_somewhere():
    links = ((page, link) for page in PAGES for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()))
    assert [f"{page.name}: {link}" for page, link in links if not (page.parent / link).exists()] == []
