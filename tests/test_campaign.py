"""A taste of the crash campaign, so that it keeps working."""

import pytest

from .helpers import ROOT, python


@pytest.mark.parametrize(
    ("call", "summary"),
    [
        ("faults.kills(d, 0, 8)", "8 kills"),
        ("faults.simulated_cuts(d, 0, 8)", "8 simulated"),
        ("mutants.run(d, 0, 1000)", "all 3 were caught"),
    ],
)
def test_a_part(tmp_path, monkeypatch, call, summary):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "scripts"))
    code = f"import pathlib, sys; from crashes import faults, mutants; d = pathlib.Path(sys.argv[1]); print({call})"
    assert python(code, tmp_path).startswith(summary)
