"""A taste of the crash campaign, so that it keeps working."""

import re

import pytest
from crashes.__main__ import PARTS
from crashes.mutants import MUTANTS

from .helpers import ROOT, python

QUICK = ["kills", "simulated-cuts"]
QUICK_MUTANTS = list(MUTANTS)[:3]


def slow_unless_in(quick, names):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


@pytest.fixture
def campaign(tmp_path, monkeypatch):
    def run(*arguments):
        if "skipped: " in (summary := python(*arguments)):
            pytest.skip(summary)
        return summary

    monkeypatch.setenv("PYTHONPATH", str(ROOT / "scripts"))
    return run


@pytest.mark.parametrize("part", slow_unless_in(QUICK, sorted(PARTS.keys() - {"mutants", "fuzz", "soak"})))
def test_a_part(campaign, tmp_path, part):
    summary = campaign("from crashes.__main__ import main; main()", part, "--budget", 0.008, "--dir", tmp_path)
    assert re.match(rf"{part} \(\d+ s\): [1-9]", summary)


@pytest.mark.parametrize("name", slow_unless_in(QUICK_MUTANTS, MUTANTS))
def test_a_mutant_is_caught(campaign, tmp_path, name):
    code = "import pathlib, sys, crashes.mutants as m; print(m.run(pathlib.Path(sys.argv[1]), 0, 1000, sys.argv[2:]))"
    assert campaign(code, tmp_path, name).startswith("1 of 1 were caught")
