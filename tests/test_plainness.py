"""The two habits of plain code that a program can check."""

import ast
from collections import defaultdict

from mlx_referee.storage.bundled import PACKAGE


def nodes_of(kind):
    for path in sorted(PACKAGE.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, kind):
                yield f"{path.relative_to(PACKAGE)}:{node.lineno}", node


def test_no_statement_assigns_several_values():
    several = [
        place
        for place, node in nodes_of(ast.Assign)
        if isinstance(node.targets[0], ast.Tuple) and isinstance(node.value, ast.Tuple)
    ]
    assert several == []


def test_no_two_classes_share_a_name():
    places = defaultdict(list)
    for place, node in nodes_of(ast.ClassDef):
        places[node.name].append(place)
    assert {name: found for name, found in places.items() if len(found) > 1} == {}
