"""The Python examples of each page run in order, as one script in an empty folder."""

import re
import subprocess
import sys

import pytest
import release

from .helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def run_examples(page, folder):
    (script := folder / "example.py").write_text("\n".join(EXAMPLE.findall(page.read_text())))
    done = subprocess.run([sys.executable, script], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, f"{page.name}: {done.stderr}"


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path):
    run_examples(page, tmp_path)


@pytest.mark.slow
def test_the_examples_of_release_0_1_run_on_this_code(tmp_path):
    if not (old := release.unpack(tmp_path / "release")):
        pytest.skip(release.ABSENT)
    pages = [page for page in sorted(old.rglob("*.md")) if EXAMPLE.search(page.read_text())]
    assert len(pages) > 8
    for page in pages:
        (tmp_path / page.stem).mkdir()
        run_examples(page, tmp_path / page.stem)


def test_only_known_kinds_of_python_examples_exist():
    """Those marked "python s3" run in tests/buckets, which has a server."""
    marked = {(page.name, mark) for page in PAGES for mark in re.findall(r"^```python(.+)", page.read_text(), re.M)}
    assert marked == {("checkpoints.md", " s3")}


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", EXAMPLE.sub("", page.read_text())):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_demo():
    done = subprocess.run([sys.executable, ROOT / "scripts/demo.py"], capture_output=True, text=True)
    assert done.returncode == 0 and "SIGKILL" in done.stdout and "reads the same values" in done.stdout, done.stderr
