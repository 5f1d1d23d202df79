"""The Python examples of each page run in order, as one script in an empty folder."""

import re
import subprocess
import sys

import pytest

from .helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path):
    (script := tmp_path / "example.py").write_text("\n".join(EXAMPLE.findall(page.read_text())))
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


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
