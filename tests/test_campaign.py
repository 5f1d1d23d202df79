"""A taste of the crash campaign, so that it keeps working."""

import itertools
import re

import pytest
from crashes import fields, mutants
from crashes.__main__ import PARTS
from crashes.mutants import MUTANTS

from mmreplay.schema.field import CODECS
from mmreplay.store import features, meta
from mmreplay.store.encodings.codecs import Jpeg, Lz4, Raw, Varying, Zstd, encoding_of
from mmreplay.store.system.folder import Folder

from .helpers import ROOT, python

QUICK = ["kills", "simulated-cuts"]
QUICK_MUTANTS = list(MUTANTS)[:1]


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
    budget = 0.004 if part in QUICK else 0.008
    summary = campaign("from crashes.__main__ import main; main()", part, "--budget", budget, "--dir", tmp_path)
    assert re.match(rf"{part} \(\d+ s, \d+ s of CPU\): [1-9]", summary)


def test_the_crews_have_each_feature_and_encoding(fast):
    required, forms = {features.LABELS, features.HISTORY}, set()  # those two come with a crew's plan
    for encoding in fields.SCHEMAS:
        with fields.create(fast / encoding, encoding) as buf:
            buf.extend(fields.steps(range(22), encoding))
            assert buf.episodes()["length"].tolist() == [11, 11]
            required.update(meta.load(Folder(str(buf.path))).requires)
            forms.update((encoding_of(field), bool(field.pool)) for field in buf.schema.values())
    assert required >= features.known() - set(CODECS)  # other tests may have registered codecs
    assert forms == set(itertools.product({Raw, Varying, Zstd, Lz4, Jpeg}, (False, True)))


@pytest.mark.parametrize("name", slow_unless_in(QUICK_MUTANTS, MUTANTS))
def test_a_mutant_is_caught(campaign, tmp_path, name):
    code = "import pathlib, sys, crashes.mutants as m; print(m.run(pathlib.Path(sys.argv[1]), 0, 1000, sys.argv[2:]))"
    assert campaign(code, tmp_path, name).startswith("1 of 1 were caught")


def test_each_mutant_has_a_folder_of_its_own(tmp_path, monkeypatch):
    def part(folder, seed, count):
        (folder / "store").mkdir()
        raise AssertionError("a step is lost")

    monkeypatch.setattr(mutants, "MUTANTS", {"one": (part, []), "another": (part, [])})
    assert mutants.run(tmp_path, 0, 1, ["one", "another"]).startswith("2 of 2 were caught")


@pytest.mark.parametrize(
    ("part", "told"), [(lambda *_: "all is well", "went by unnoticed"), (lambda *_: 1 / 0, "campaign itself failed")]
)
def test_a_mutant_that_is_not_caught_fails_the_run(tmp_path, monkeypatch, part, told):
    monkeypatch.setattr(mutants, "MUTANTS", {"a safeguard": (part, [])})
    with pytest.raises(AssertionError, match=told):
        mutants.run(tmp_path, 0, 1, ["a safeguard"])
