"""The package's structure: which module may use which, and how."""

import ast
import graphlib

import pytest

from .helpers import ROOT

PACKAGE = ROOT / "mmreplay"
# From the bottom up. A module may import from its own line and those above it. The longest match counts.
LAYERS = [
    "kernel",
    "errors _util schema batch rate_limit",
    "store",
    "sampling",
    "attrs checkpoints writer bulk.readable bulk.blocks bulk.added bulk.arrow",
    "analysis.lazy analysis.quantiles analysis.stats analysis.summary analysis.tally",
    "subset buffer internals prioritized mix",
    "bulk",
    "analysis classic",
    "datasets integrations",
    "cli",
]
# Private names that are not ours: those of named tuples, and hooks for which a library has no public name.
FOREIGN = {"_asdict", "_fields", "_replace", "_bump_mutation_revision"}
FOREIGN_IN = {
    "classic._pickles": {"_COMPRESSORS", "_Unpickler", "_buffered_read_file", "_detect_compressor"},
    "integrations.torch.passes": {"_get_default_store"},
}


@pytest.fixture(scope="module")
def modules():
    """The syntax tree of each module, by its name within the package."""
    files = PACKAGE.rglob("*.py")
    return {".".join(file.relative_to(PACKAGE).with_suffix("").parts): ast.parse(file.read_text()) for file in files}


def imports(name, tree, modules):
    """The modules of the package that this one imports, in functions and for type checking too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = [*name.split(".")[: -node.level], *filter(None, [node.module])]
            for alias in node.names:
                named = [*base, alias.name]
                candidates = map(".".join, (named, [*named, "__init__"], base, [*base, "__init__"]))
                yield next(found for found in candidates if found in modules)


def outside_imports(tree):
    """The top-level names of the other packages that a module imports."""
    names = [alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and not node.level]
    return {name.partition(".")[0] for name in names}


def layer(name):
    levels = {prefix: level for level, line in enumerate(LAYERS) for prefix in line.split()}
    return levels[max((prefix for prefix in levels if f"{name}.".startswith(f"{prefix}.")), key=len)]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_uses(tree):
    """The private names that a module imports, or looks up on another object, and does not define itself."""
    used, defined = set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.ImportFrom):
            used.update(alias.name for alias in node.names)
        elif isinstance(node, ast.Attribute):
            if ast.unparse(node.value) not in ("self", "cls", "super()"):
                used.add(node.attr)
            elif isinstance(node.ctx, ast.Store):
                defined.add(node.attr)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            owner, name = node.args[:2]
            if ast.unparse(owner) != "self" and isinstance(name, ast.Constant):
                used.add(name.value)
    return set(filter(is_private, used - defined))


def test_imports_point_one_way(modules):
    inner = {name: tree for name, tree in modules.items() if name not in ("__init__", "__main__")}
    pairs = [(name, other) for name, tree in inner.items() for other in imports(name, tree, modules)]
    assert ("subset", "analysis.stats") in pairs
    assert not [(name, other) for name, other in pairs if other != "__init__" and layer(other) > layer(name)]


def test_there_is_no_import_cycle(modules):
    graph = {name: set(imports(name, tree, modules)) - {name} for name, tree in modules.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("errors") < order.index("buffer")


def test_only_the_system_package_knows_the_operating_system(modules):
    users = {name for name, tree in modules.items() if outside_imports(tree) & {"fcntl", "ctypes", "mmap", "resource"}}
    assert users and all(name.startswith("store.system.") for name in users), users


def test_the_rest_of_the_package_knows_no_encoding_but_raw(modules):
    """Raw is an exception, because the bookkeeping columns and the mutable fields always use it."""
    shared = {f"store.encodings.{name}" for name in ("codecs", "column", "encoder", "pool", "raw", "ring")}
    outside = {name: tree for name, tree in modules.items() if not name.startswith("store.encodings.")}
    used = {other for name, tree in outside.items() for other in imports(name, tree, modules)}
    assert {name for name in used if name.startswith("store.encodings.")} == shared


def test_no_module_uses_the_private_names_of_another(modules):
    allowed = FOREIGN | {name.rpartition(".")[2] for name in modules}  # a module's own name hides it only from users
    found = {name: private_uses(tree) - allowed - FOREIGN_IN.get(name, set()) for name, tree in modules.items()}
    assert not {name: uses for name, uses in found.items() if uses}


@pytest.mark.parametrize("code", ["from .a import _b", "buf._b()", "self._a._b = 1", "getattr(view, '_b', None)"])
def test_a_use_of_a_private_name_is_noticed(code):
    assert private_uses(ast.parse(code)) == {"_b"}
