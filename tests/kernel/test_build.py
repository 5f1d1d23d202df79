"""Building and installing the kernel."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tomllib

import pytest

from mmreplay import kernel

from ..helpers import ROOT

COMPILER = shlex.split(sysconfig.get_config_var("CC"))[0]
HEADERS = sysconfig.get_path("include")
(EXTENSION,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["ext-modules"]
pytestmark = pytest.mark.skipif(
    not shutil.which(COMPILER) or not os.path.exists(f"{HEADERS}/Python.h"), reason="there is no C compiler"
)


def run(*command, cwd, **variables):
    inherited = {name: value for name, value in os.environ.items() if name not in ("MMREPLAY_KERNEL", "PYTHONPATH")}
    done = subprocess.run(command, cwd=cwd, env=inherited | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-5000:]
    return done.stdout


def compile_to(folder, *flags):
    target = folder / f"compiled{sysconfig.get_config_var('EXT_SUFFIX')}"
    options = ["-shared", "-fPIC", f"-I{HEADERS}", *EXTENSION["extra-compile-args"], *flags]
    run(COMPILER, *options, *EXTENSION["sources"], "-o", target, cwd=ROOT)


def copy_source(target):
    for name in ("mmreplay", "tests", "scripts"):
        shutil.copytree(ROOT / name, target / name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, target)
    return target


def test_the_kernel_was_built():
    """Its build may fail in silence, and its tests would then be skipped."""
    assert (kernel.native is None) == (os.environ.get("MMREPLAY_KERNEL") == "0")


@pytest.mark.parametrize(("variables", "word"), [({}, "with"), ({"MMREPLAY_KERNEL": "0"}, "without")])
def test_the_version_says_whether_the_kernel_is_in_use(variables, word):
    assert f", {word} the C kernel" in run(sys.executable, "-m", "mmreplay", "--version", cwd=ROOT, **variables)


def test_it_compiles_without_a_warning_and_for_any_processor(tmp_path):
    assert {"-Wall", "-Wextra"} <= set(EXTENSION["extra-compile-args"])
    assert not [flag for flag in EXTENSION["extra-compile-args"] if flag.startswith("-m")]
    compile_to(tmp_path, "-Werror")


@pytest.mark.slow
def test_under_the_sanitizers(tmp_path):
    folder = copy_source(tmp_path) / "mmreplay/kernel"
    compile_to(folder, "-O1", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
    variables = {
        "LD_PRELOAD": run(COMPILER, "-print-file-name=libasan.so", cwd=ROOT).strip(),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python does not free everything at exit
        "PYTHONMALLOC": "malloc",
    }
    where = "from mmreplay import kernel; print(kernel.native.__file__)"
    assert run(sys.executable, "-c", where, cwd=tmp_path, **variables).startswith(str(folder))
    tests = ["tests/kernel", "--ignore", "tests/kernel/test_build.py", "-k", "not model"]
    output = run(sys.executable, "-m", "pytest", "-q", "--capture=sys", *tests, cwd=tmp_path, **variables)
    assert "passed" in output and "skipped" not in output


USE = """
import mmreplay, sys
from mmreplay.cli.main import main
assert mmreplay.__file__.startswith(sys.argv[1])
with mmreplay.ReplayBuffer("store") as buf:
    buf.add(x=7)
    assert buf.sample(2)["x"].tolist() == [7, 7]
sys.argv[1:] = ["--version"]
main()
"""


@pytest.mark.slow
@pytest.mark.parametrize("has_compiler", [True, False])
@pytest.mark.parametrize("form", ["wheel", "sdist", "git"])
def test_it_installs(tmp_path, form, has_compiler):
    source, target = copy_source(tmp_path / "source"), tmp_path / "installed"
    variables = {} if has_compiler else {"CC": str(tmp_path / "no-compiler")}
    if form == "git":
        author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init"], ["add", "."], [*author, "commit", "-m", "All"]):
            run("git", *command, cwd=source)
        package = f"git+{source.as_uri()}"
    else:
        run(sys.executable, "-m", "build", "--no-isolation", f"--{form}", cwd=source, **variables)
        (package,) = (source / "dist").iterdir()
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--target", target]
    run(sys.executable, "-m", "pip", "install", *options, package, cwd=tmp_path, **variables)
    # With -S, the editable install of the project cannot lend its own kernel.
    paths = f"{target}:{sysconfig.get_path('purelib')}"
    version = run(sys.executable, "-S", "-c", USE, target, cwd=tmp_path, PYTHONPATH=paths)
    assert f", {'with' if has_compiler else 'without'} the C kernel" in version
    assert (target / "mmreplay/py.typed").exists() and (target / "mmreplay/kernel/compiled.pyi").exists()
    assert {path.name.partition("-")[0] for path in target.iterdir()} == {"bin", "mmreplay"}
