"""Every example in the manual runs, and every link leads somewhere."""

import ast
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from pkgutil import resolve_name

import jax
import pytest

import jaxglm

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "jaxglm/data", tmp_path / "jaxglm/data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    names = {"__name__": "example"}
    try:
        for language, code in blocks(page):
            if language == "python":
                exec(compile(code, str(page), "exec"), names)
                continue
            for line in re.findall(r"^jaxglm .*", code.replace("\\\n", " "), re.MULTILINE):
                subprocess.run(f"{shlex.quote(sys.executable)} -m {line}", shell=True, check=True)
    finally:
        jax.config.update("jax_enable_x64", False)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#\s]+\.\w+)(?:#[^)]*)?\)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_type_checkers_see_the_names_that_load_lazily():
    tree = ast.parse((ROOT / "jaxglm/__init__.py").read_text(encoding="utf-8"))
    (block,) = (node.body for node in tree.body if isinstance(node, ast.If))
    declared = {alias.name: node.module for node in block for alias in node.names}
    assert sorted(declared) == dir(jaxglm)
    assert [
        name for name, home in declared.items() if getattr(jaxglm, name) is not resolve_name(f"{home}.{name}")
    ] == []


def test_the_reference_names_everything_public():
    reference = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert [name for name in dir(jaxglm) if f"`{name}" not in reference] == []
