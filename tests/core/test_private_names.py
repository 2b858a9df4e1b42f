"""The private names of libraries that the source uses. Those on DeepSpeed's objects are touched by test_engine.py."""

import ast
import pkgutil
import re
import tomllib
from functools import reduce

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from .test_layout import FOLDERS, ROOT

LIBRARIES = ("torch", "deepspeed", "transformers", "pyarrow")
# Not found by their underscores: undocumented, and reached by a string or only assigned to.
UNDOCUMENTED = [
    "deepspeed.comm.comm:cdb",
    "deepspeed.comm.torch:build_shm_op",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "transformers.initialization:no_init_weights",
    "transformers.integrations.deepspeed",
]


def private_uses(source):
    """(imported name, attributes) for each dotted name of those libraries that has a private part."""
    nodes, imported = list(ast.walk(ast.parse(source))), {}
    for node in nodes:
        if isinstance(node, ast.Import):
            imported |= {alias.asname or alias.name: alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            imported |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    for dotted in {ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute | ast.Name)}:
        first, *rest = dotted.split(".")
        whole = ".".join([imported.get(first, ""), *rest])
        if whole.split(".")[0] in LIBRARIES and re.fullmatch(r"[\w.]*\._[^_][\w.]*", whole):
            yield imported[first], tuple(rest)


def test_every_private_name_in_the_source_exists():
    from mallam.pretrain.engine.zero import import_deepspeed

    import_deepspeed("cpu")
    paths = [path for folder in ("mallam", *FOLDERS) for path in (ROOT / folder).rglob("*.py")]
    uses = {use for path in paths for use in private_uses(path.read_text())}
    assert ("torch", ("_dynamo", "maybe_mark_dynamic")) in uses
    for name, attributes in [*uses, *((name, ()) for name in UNDOCUMENTED)]:
        reduce(getattr, attributes, pkgutil.resolve_name(name))


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_plain_install_takes_no_later_release_than_the_tested_one(library):
    requirements = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    allowed = next(each.specifier for each in requirements if each.name == library)
    tested = Version(re.search(rf"^{library}==(.*)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)[1])
    major, minor, micro = tested.release
    later = {"deepspeed": f"{major}.{minor}.{micro + 1}", "pyarrow": f"{major + 1}"}.get(
        library, f"{major}.{minor + 1}"
    )
    assert tested in allowed and later not in allowed
