import atexit
import importlib
import inspect
import multiprocessing
import os
import pkgutil
import re
import runpy
from types import FunctionType

import pytest

import rollflow
from tests.helpers import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.S | re.M)


def is_public(module):
    return not module.startswith(("rollflow.__main__", "rollflow.tensors"))


def public_names():
    found = pkgutil.walk_packages(rollflow.__path__, "rollflow.")
    names = ["rollflow", *(module.name for module in found if is_public(module.name))]
    for module in map(importlib.import_module, names):
        for name in getattr(module, "__all__", ()):
            getattr(module, name)
            yield f"{module.__name__}.{name}"


def test_the_public_names_are_those_on_record():
    assert sorted(public_names()) == (ROOT / "tests/public_api.txt").read_text().split()


def test_the_light_packages_import_no_framework():
    loaded = run_python("""
        import sys
        import rollflow, rollflow.batches, rollflow.dataflow, rollflow.execution, rollflow.cli
        print(*{"ray", "torch", "tensorflow"} & sys.modules.keys())
    """)
    assert loaded.split() == []


def run_as_main(script):
    os.chdir(script.parent)
    os.dup2(os.open(script.with_suffix(".err"), os.O_WRONLY | os.O_CREAT), 2)
    try:
        runpy.run_path(str(script), run_name="__main__")
    finally:
        atexit._run_exitfuncs()  # Such as Ray's, which a forked process would skip.


@pytest.mark.parametrize(
    "page", [p for p in PAGES if PYTHON_BLOCK.search(p.read_text())], ids=lambda page: page.name
)
def test_the_manuals_python_runs(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join([*PYTHON_BLOCK.findall(page.read_text()), "open('reached', 'w')"]))
    # Each page has a process of its own, forked from one that has done the slow imports.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "rollflow.algorithms"])
    process = context.Process(target=run_as_main, args=[script])
    process.start()
    process.join()
    assert (tmp_path / "reached").exists(), script.with_suffix(".err").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_links_lead_somewhere(page):
    prose = PYTHON_BLOCK.sub("", page.read_text())
    for target, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize("script", ["generate_config.py", "generate_rllib_keys.py"])
def test_the_generated_pages_are_current(script):
    generator = runpy.run_path(str(ROOT / "docs" / script))
    assert generator["PAGE"].read_text() == generator["page"](), "Run `make docs`."


def test_every_public_name_and_method_has_a_docstring():
    missing = []
    for path in public_names():
        module, _, name = path.rpartition(".")
        found = getattr(importlib.import_module(module), name)
        if not callable(found):
            continue
        if not found.__doc__:
            missing.append(path)
        for method, member in vars(found).items() if isinstance(found, type) else ():
            is_method = isinstance(member, FunctionType | classmethod | staticmethod | property)
            if is_method and method[0] != "_" and not inspect.getdoc(getattr(found, method)):
                missing.append(f"{path}.{method}")
    assert missing == []
