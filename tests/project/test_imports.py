"""No module imports itself through others. Imports inside functions and under TYPE_CHECKING count too."""

import ast
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from support import ROOT


def import_graph(package):
    """For each module of the package, those of the package that it imports."""
    paths = {}
    for path in package.rglob("*.py"):
        name = ".".join(path.relative_to(package.parent).with_suffix("").parts)
        paths[name.removesuffix(".__init__")] = path
    graph = {}
    for name, path in paths.items():
        imported = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{name} has a relative import"
                for alias in node.names:
                    submodule = f"{node.module}.{alias.name}"
                    imported.add(submodule if submodule in paths else node.module)
        graph[name] = imported & paths.keys()
    return graph


def a_circle(graph):
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1]
    return []


def test_the_package_has_no_import_circle():
    graph = import_graph(ROOT / "uwfmil")
    assert "uwfmil.cluster.graph" in graph["uwfmil.cluster.ledger"]
    assert a_circle(graph) == []


def test_a_circle_through_late_and_type_only_imports_is_found():
    Path("pkg").mkdir()
    Path("pkg/a.py").write_text("from pkg import b")
    Path("pkg/b.py").write_text("def late():\n    from pkg.c import thing")
    Path("pkg/c.py").write_text("if TYPE_CHECKING:\n    import pkg.a")
    assert set(a_circle(import_graph(Path("pkg")))) == {"pkg.a", "pkg.b", "pkg.c"}
