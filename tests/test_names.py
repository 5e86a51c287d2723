import ast
from collections import Counter

from conftest import ROOT


def test_no_two_classes_have_one_name():
    trees = [ast.parse(path.read_text()) for path in (ROOT / "ppa").rglob("*.py")]
    classes = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    counts = Counter(node.name for node in classes)
    assert counts["Loader"] == 1
    assert [name for name, count in counts.items() if count > 1] == []
