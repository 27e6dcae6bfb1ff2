import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions

from tests.support import ROOT


def test_every_package_that_is_imported_is_declared():
    def plain(name):
        return re.match(r"[\w-]+", name)[0].lower().replace("_", "-")

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lists = [project["dependencies"], *project["optional-dependencies"].values()]
    declared, imported = {plain(each) for names in lists for each in names}, set()
    for path in (ROOT / "python").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = (
                    [node.module]
                    if isinstance(node, ast.ImportFrom)
                    else [a.name for a in node.names]
                )
                imported |= {name.partition(".")[0] for name in names}
    outside = imported - {"exagent", "annotationlib", *sys.stdlib_module_names}
    homes = packages_distributions()
    assert "httpx2" in outside
    assert [name for name in outside if not declared & set(map(plain, homes[name]))] == []
