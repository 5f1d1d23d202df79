"""The public names, signatures and flags. `python -m tests.test_surface` lists them anew, after an addition."""

import argparse
import importlib
import inspect
import re
from pathlib import Path

import pytest

from .helpers import ROOT, python

LISTING = Path(__file__).with_name("surface.txt")
ADAPTERS = [
    *(f"mmreplay.classic.{name}" for name in ("image", "keyed", "offline", "seeded", "split", "tensor")),
    *(f"mmreplay.integrations.{name}" for name in ("gymnasium", "jax", "pettingzoo", "ray", "sb3", "torch", "torchrl")),
]
MODULES = ["mmreplay", "mmreplay.errors", *ADAPTERS]
HANDED_OUT = {  # users do not construct these
    *("Writer", "VectorWriter", "ShardedWriter", "ShardedVectorWriter"),
    *("Draw", "Steps", "Selector", "View", "Columns", "Prefetcher", "FieldStats", "Subset"),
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


def public_values(modules):
    """The full name and the value of each public name of these modules."""
    for module in map(importlib.import_module, modules):
        own = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        for name in getattr(module, "__all__", [name for name in own if name[0] != "_"]):
            yield f"{module.__name__}.{name}", getattr(module, name)


def commands():
    """The parser of each command, by its name."""
    from mmreplay.cli.main import parser

    (subparsers,) = [action for action in parser()._actions if isinstance(action, argparse._SubParsersAction)]
    return subparsers.choices


def surface():
    for name, value in public_values(MODULES):
        if inspect.isclass(value):
            yield from members(name, value)
        else:
            yield name + (signature(value) if callable(value) else "")
    for name, command in commands().items():
        yield " ".join(["$ mmreplay", name, *("/".join(one.option_strings) or one.dest for one in command._actions)])


def test_the_public_surface_is_as_listed():
    listed = python("from tests.test_surface import surface; print(*surface(), sep='\\n')")  # keeps torch out of here
    assert listed.splitlines() == LISTING.read_text().splitlines()


def test_the_reference_names_all_of_the_core():
    page = (ROOT / "docs/reference.md").read_text()
    lines = [line for line in LISTING.read_text().splitlines() if not re.match(r"\$|mmreplay.(classic|integ)", line)]
    names = {re.match(r"[\w.]+", line)[0].rpartition(".")[2] for line in lines}
    assert not {name for name in names if name[0] != "_" and not re.search(rf"\b{name}\b", page)}


def test_every_argument_of_the_command_has_help():
    assert not [(name, one.dest) for name, command in commands().items() for one in command._actions if not one.help]


def documented_arguments(docstring):
    """The names in the section "Parameters" of a docstring in numpy's style."""
    section = re.search(r"^Parameters\n-+\n(.*?)(?:\n\n\w+\n-+\n|\Z)", docstring, re.MULTILINE | re.DOTALL)
    entries = re.findall(r"^(\S.*?)(?: : .*)?$", section[1], re.MULTILINE) if section else []
    return [name.lstrip("*") for entry in entries for name in entry.split(", ")]


def own_methods(cls):
    """The names of a class's public methods, except those that an interface documents.

    The interfaces are the class's bases from other packages, and our protocols for selectors and views.
    """
    ours = [base for base in cls.__mro__ if base.__module__.startswith("mmreplay")]
    exempt = {key for base in cls.__mro__ if base not in ours for key in vars(base)}
    if cls.__name__ not in ("Selector", "View", "Draw", "Steps"):
        exempt |= {"select", "read", "fits", "fitting_ids", "is_complete"}
    keys = {key for base in ours for key in vars(base) if key[0] != "_"} - exempt
    return sorted(key for key in keys if inspect.isroutine(getattr(cls, key)))


def public_callables(modules):
    """Each public callable of these modules: its name, what has its docstring, and the function that it calls."""
    for name, value in public_values(modules):
        if inspect.isfunction(value):
            yield name, value, value
        elif inspect.isclass(value):
            has_our_constructor = getattr(value.__init__, "__module__", "").startswith("mmreplay")
            if has_our_constructor and value.__name__ not in HANDED_OUT - {"Prefetcher"}:
                yield name, value, value.__init__
            for key in own_methods(value):
                yield f"{name}.{key}", getattr(value, key), getattr(value, key)


def docstring_faults(owner, function):
    if not owner.__doc__:
        yield "it has no docstring"
        return
    docstring, signature = inspect.getdoc(owner), inspect.signature(function)
    documented = documented_arguments(docstring)
    arguments = [argument for argument in signature.parameters if argument != "self"]
    if documented != arguments:
        yield f"it documents the arguments {documented}, but takes {arguments}"
    if ("\nReturns\n---" in docstring) != (signature.return_annotation is not None):
        yield "it must have a section Returns if, and only if, it returns a value"


@pytest.mark.parametrize(
    ("owner", "function"),
    [pytest.param(owner, function, id=name) for name, owner, function in public_callables(["mmreplay"])],
)
def test_docstrings_describe_each_argument_and_the_result(owner, function):
    assert not list(docstring_faults(owner, function))


def test_the_docstrings_of_the_adapters_describe_each_argument_and_the_result():
    faults = python(  # keeps torch and Ray out of here
        """
        from tests.test_surface import ADAPTERS, docstring_faults, public_callables

        callables = list(public_callables(ADAPTERS))
        assert {owner.__module__.split(".")[1] for _, owner, _ in callables} == {"classic", "integrations"}
        for name, owner, function in callables:
            for fault in docstring_faults(owner, function):
                print(f"{name}: {fault}")
        """
    )
    assert not faults.splitlines()


if __name__ == "__main__":
    LISTING.write_text("".join(f"{line}\n" for line in surface()))
