"""Every example in the manual runs and prints what it shows, and every link leads somewhere."""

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
    return re.findall(r"^```(python|sh|text)\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


NUMBER = r"-?\d+\.\d*(?:e[-+]\d+)?"


def is_printed(shown, printed):
    """Whether these lines stand together in the output. A last digit may differ between machines."""

    def parts(lines):
        text = " ".join(" ".join(lines).split())
        return re.sub(NUMBER, "#", text), [float(number) for number in re.findall(NUMBER, text)]

    shown, printed = shown.splitlines(), printed.splitlines()
    words, numbers = parts(shown)
    candidates = (parts(printed[start : start + len(shown)]) for start in range(len(printed)))
    return any(text == words and found == pytest.approx(numbers, rel=2e-3, abs=0) for text, found in candidates)


def test_a_changed_figure_or_word_is_noticed():
    assert is_printed("loss  0.50292", "heading\nloss 0.502921\n")
    assert not any(is_printed(shown, "loss 0.502921") for shown in ("loss 0.51", "gain 0.502921", "loss"))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_examples_run_and_print_what_is_shown(page, tmp_path, monkeypatch, capfd):
    shutil.copytree(ROOT / "jaxglm/data", tmp_path / "jaxglm/data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    names, printed = {"__name__": "example"}, ""
    try:
        for language, code in blocks(page):
            if language == "text":
                assert is_printed(code, printed), printed
                continue
            if language == "python":
                exec(compile(code, "example.py", "exec"), names)
            for line in re.findall(r"^jaxglm .*", code.replace("\\\n", " "), re.MULTILINE):
                subprocess.run(f"{shlex.quote(sys.executable)} -m {line}", shell=True, check=True)
            printed = capfd.readouterr().out
            for comment in re.findall(r"print\(.*\)  # (\[.*\])$", code, re.MULTILINE):
                assert is_printed(comment, printed), printed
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
