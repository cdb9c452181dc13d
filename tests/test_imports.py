"""Rules of the package's structure that import-linter cannot state."""

import ast
import graphlib

import grimp

from tests.support import ROOT


def test_no_modules_import_one_another_in_a_circle():
    graph = grimp.build_graph("maxmoe", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 300


def test_only_the_config_and_the_objectives_read_an_objectives_switch():
    readers = {
        path.relative_to(ROOT / "maxmoe").parts[0]
        for path in (ROOT / "maxmoe").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr in ("use_dpo", "use_grpo")
    }
    assert "config" in readers and readers <= {"config", "objectives"}
