"""The package's imports run one way, as docs/architecture.md lists its folders."""

import ast
import graphlib
import re
import tomllib
from pathlib import Path

from dnnjit.cache.lookup import UNHASHED_FOLDERS

ROOT = Path(__file__).parents[1]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "dnnjit").rglob("*.py")
}
LAYERS = re.findall(r"^\| `(\w+)/` \|", (ROOT / "docs" / "architecture.md").read_text(), re.MULTILINE)


def imports_of(module):
    """Those inside functions and for type checkers count too."""
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            yield from (inner if (inner := f"{node.module}.{x.name}") in FILES else node.module for x in node.names)


IMPORTS = {module: FILES.keys() & imports_of(module) for module in FILES}


def part_of(module):
    return [*module.split("."), "__init__"][1]


def depth(module):
    """The modules that users import lie between the commands and the front ends, and private ones beneath all."""
    part = part_of(module)
    if part in LAYERS:
        return LAYERS.index(part)
    if part == "__main__":
        return -1
    return len(LAYERS) if re.match("_[a-z]", part) else LAYERS.index("frontends") - 0.5


def test_the_docs_list_every_folder():
    assert sorted(LAYERS) == sorted(path.parent.name for path in ROOT.glob("dnnjit/*/__init__.py"))


def test_no_module_imports_from_above():
    assert not [(module, other) for module in FILES for other in IMPORTS[module] if depth(other) < depth(module)]


def test_imports_form_no_circle():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(FILES)


def test_the_compiler_and_the_reference_share_only_private_modules():
    users = {part_of(module) for module in FILES if "reference" in map(part_of, IMPORTS[module])}
    assert users <= {"reference", "graph", "selftest", "cli"}
    assert LAYERS[-1] == "reference"


def test_the_fingerprint_covers_all_code_that_makes_a_plan():
    reached, waiting = set(), ["dnnjit.graph.provider"]
    while waiting:
        reached.add(module := waiting.pop())
        waiting += IMPORTS[module] - reached
    assert "dnnjit.backends.gpu.targets" in reached
    assert not [module for module in reached if UNHASHED_FOLDERS.intersection(module.split("."))]


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == {module for module in FILES if FILES[module].name == "__init__.py"} | {"dnnjit.templates"}
