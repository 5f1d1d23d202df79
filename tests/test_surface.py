"""The public names, signatures and flags. `python -m tests.test_surface` lists them anew, after an addition."""

import argparse
import importlib
import inspect
import re
from pathlib import Path

import pytest

import mmreplay

from .helpers import ROOT, python

LISTING = Path(__file__).with_name("surface.txt")
MODULES = [
    "mmreplay",
    "mmreplay.errors",
    *(f"mmreplay.classic.{name}" for name in ("image", "keyed", "offline", "split", "tensor")),
    *(f"mmreplay.integrations.{name}" for name in ("gymnasium", "ray", "sb3", "torch", "torchrl")),
]
HANDED_OUT = {  # users do not construct these
    *("Writer", "VectorWriter", "ShardedWriter", "ShardedVectorWriter"),
    *("Draw", "Steps", "Selector", "View", "Columns", "Prefetcher", "FieldStats"),
}


def signature(function):
    whole = inspect.signature(function)
    bare = [part.replace(annotation=part.empty) for part in whole.parameters.values() if part.name != "self"]
    return re.sub(r" at 0x\w+", "", str(inspect.Signature(bare)))


def members(name, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("mmreplay")]
    if issubclass(cls, BaseException):
        yield f"{name} is a {', '.join(base.__name__ for base in cls.__bases__)}"
    elif any("__init__" in vars(base) for base in ours) and cls.__name__ not in HANDED_OUT:
        yield name + signature(cls.__init__)
    else:
        yield name
    found = {key: value for base in ours[::-1] for key, value in vars(base).items()}
    found |= {key: None for base in ours for key in inspect.get_annotations(base) if key not in found}
    for key, value in sorted(found.items()):
        if not key.startswith("_") or key in ("__len__", "__iter__", "__enter__", "__getitem__", "__setitem__"):
            is_method = inspect.isfunction(value) or isinstance(value, staticmethod | classmethod)
            yield f"{name}.{key}{signature(getattr(cls, key)) if is_method else ''}"


def surface():
    from mmreplay.cli.main import parser

    for module in map(importlib.import_module, MODULES):
        own = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        for name in getattr(module, "__all__", [name for name in own if name[0] != "_"]):
            value, full = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(value):
                yield from members(full, value)
            else:
                yield full + (signature(value) if callable(value) else "")
    (commands,) = [action for action in parser()._actions if isinstance(action, argparse._SubParsersAction)]
    for name, command in commands.choices.items():
        yield " ".join(["$ mmreplay", name, *("/".join(one.option_strings) or one.dest for one in command._actions)])


def test_the_public_surface_is_as_listed():
    listed = python("from tests.test_surface import surface; print(*surface(), sep='\\n')")  # keeps torch out of here
    assert listed.splitlines() == LISTING.read_text().splitlines()


def test_the_reference_names_all_of_the_core():
    page = (ROOT / "docs/reference.md").read_text()
    lines = [line for line in LISTING.read_text().splitlines() if not re.match(r"\$|mmreplay.(classic|integ)", line)]
    names = {re.match(r"[\w.]+", line)[0].rpartition(".")[2] for line in lines}
    assert not {name for name in names if name[0] != "_" and not re.search(rf"\b{name}\b", page)}


def documented_arguments(docstring):
    """The names in the section "Parameters" of a docstring in numpy's style."""
    section = re.search(r"^Parameters\n-+\n(.*?)(?:\n\n\w+\n-+\n|\Z)", docstring, re.MULTILINE | re.DOTALL)
    heads = re.findall(r"^(\S.*?)(?: : .*)?$", section[1], re.MULTILINE) if section else []
    return [name.lstrip("*") for head in heads for name in head.split(", ")]


def core_callables():
    """Each public name of the core, what has its docstring, and the function that it calls."""
    for name in mmreplay.__all__:
        value = getattr(mmreplay, name)
        if inspect.isfunction(value):
            yield name, value, value
        elif inspect.isclass(value):
            if "__init__" in vars(value) and name not in HANDED_OUT - {"Prefetcher"}:
                yield name, value, value.__init__
            of_protocols = (
                () if name in ("Selector", "View", "Draw", "Steps") else ("select", "read", "fits", "fitting_ids")
            )
            for key in vars(value):
                if key[0] != "_" and key not in of_protocols and inspect.isfunction(method := getattr(value, key)):
                    yield f"{name}.{key}", method, method


@pytest.mark.parametrize(("name", "owner", "function"), [pytest.param(*one, id=one[0]) for one in core_callables()])
def test_docstrings_describe_each_argument_and_the_result(name, owner, function):
    docstring, signature = inspect.getdoc(owner), inspect.signature(function)
    assert documented_arguments(docstring) == [argument for argument in signature.parameters if argument != "self"]
    assert ("\nReturns\n---" in docstring) == (signature.return_annotation is not None)


if __name__ == "__main__":
    LISTING.write_text("".join(f"{line}\n" for line in surface()))
