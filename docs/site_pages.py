"""MkDocs hooks for the parts of the site that come from the code and from outside `docs/`."""

import importlib
import inspect
import os
import re
import sys
import tempfile
import textwrap
from pathlib import Path

from mkdocs.structure.files import File

from rollflow.algorithms import PPOTrainer
from rollflow.cli.experiments import trainer_class
from rollflow.core.ray_runtime import stop_ray

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
FROM_THE_ROOT = {ROOT / "README.md": "index.md", ROOT / "CHANGELOG.md": "changelog.md"}
LINK = re.compile(r"(?<=\]\()(?!http)([\w./-]+)(?=[#)])")
PLAN = re.compile(r"^<!-- plan: (\S+) (\S+) -->$", re.M)
COMPACT = '%%{init: {"flowchart": {"rankSpacing": 20, "padding": 6}}}%%'


def on_files(files, config):
    """Adds the README, the changelog, the API reference and each file that a page links to."""
    pages = {name: path.read_text() for path, name in FROM_THE_ROOT.items()} | api_pages()
    for page in (*FROM_THE_ROOT, *DOCS.rglob("*.md")):
        for link in LINK.findall(page.read_text()):
            name = place_in_site(path := (page.parent / link).resolve())
            if name.startswith("source/") and path.is_file():
                code = f"````{path.suffix[1:] or 'text'}\n{path.read_text()}````"
                pages[name] = f"# `{path.relative_to(ROOT)}`\n\n{code}\n"
    for name, text in pages.items():
        files.append(File.generated(config, name, content=text))


def place_in_site(path):
    if path.is_relative_to(DOCS) and path.suffix != ".py":
        return str(path.relative_to(DOCS))
    return FROM_THE_ROOT.get(path) or f"source/{path.relative_to(ROOT)}.md"


def on_page_markdown(markdown, page, **_):
    """Points the links at the site's pages, and fills in each algorithm's plan."""
    name = page.file.src_uri
    if name.startswith(("api-", "source/")):
        return markdown
    folder = ROOT if name in FROM_THE_ROOT.values() else (DOCS / name).parent

    def in_site(link):
        return os.path.relpath(place_in_site((folder / link[0]).resolve()), Path(name).parent)

    return PLAN.sub(lambda found: plan_of(*found.groups()), LINK.sub(in_site, markdown))


def on_post_build(**_):
    stop_ray()


def plan_of(algorithm, env):
    """Returns the source of an algorithm's plan, and the diagram of that plan as it is built."""
    cls = trainer_class(algorithm)
    sources = [textwrap.dedent(inspect.getsource(one)) for one in with_callees(cls.execution_plan)]
    with tempfile.TemporaryDirectory() as folder:
        config = {"env": env}
        if cls.__module__.endswith(".offline"):
            with PPOTrainer({"env": env, "output": folder}) as logger:
                logger.workers.local_worker().sample()
            config["input"] = folder
        with cls(config) as trainer:
            diagram = trainer.plan.explain("mermaid", show=False)
    code = "\n\n".join(sources)
    return (
        f"```python\n{code}```\n\nWith its defaults, `{cls.__name__}` builds these stages. "
        "Each box says where the stage runs, and which line built it."
        f"\n\n```mermaid\n{COMPACT}\n{diagram}\n```"
    )


def with_callees(function):
    """Returns a function, and those of `rollflow.algorithms` that it calls, at any depth."""
    found = [function]
    for one in found:
        for name in re.findall(r"\b([a-z_][\w.]*)\(", inspect.getsource(one).partition("(")[2]):
            owner, _, member = name.rpartition(".")
            scope = (
                getattr(one.__globals__.get(owner), "__dict__", {}) if owner else one.__globals__
            )
            called = scope.get(member)
            is_ours = inspect.isfunction(called) and ".algorithms." in called.__module__
            found += [called] if is_ours and called not in found else []
    return found


def api_pages():
    """Returns a page for each public package. An object with several names is described once."""
    paths = (ROOT / "tests/public_api.txt").read_text().split()
    pages, described, shown = {}, {}, set()
    for path in sorted(paths, key=reading_order):
        module_name, _, name = path.rpartition(".")
        package = ".".join(module_name.split(".")[:2])
        page = f"api-{package.rpartition('.')[2]}.md"
        module = importlib.import_module(module_name)
        lines = pages.setdefault(page, [f"# `{package}`", sys.modules[package].__doc__])
        if module_name != package and module_name not in shown:
            shown.add(module_name)
            lines += [f"## `{module_name}`", module.__doc__.partition("\n\n")[0]]
        level, value = 2 + (module_name != package), getattr(module, name)
        if (first := described.setdefault(id(value) if callable(value) else path, path)) != path:
            lines.append(f'<a id="{path}"></a>`{name}` is also here. See [`{first}`][{first}].')
        else:
            options = f"heading_level: {level}, inherited_members: {inherited(value, paths)}"
            lines.append(f"::: {path}\n    options: {{{options}}}")
    return {page: "\n\n".join(lines) + "\n" for page, lines in pages.items()}


def reading_order(path):
    """Puts a package before its modules, and constants after classes and functions."""
    module, _, name = path.rpartition(".")
    return path.count("."), module, name.isupper() and "_" in name, name


def inherited(value, public):
    """Returns the members that a class has from Rollflow's bases that have no entry themselves."""
    names = {path.rpartition(".")[2] for path in public}
    bases = getattr(value, "__mro__", ())[1:]
    described = {base for one in bases if one.__name__ in names for base in one.__mro__}
    hidden = [base for base in bases if base.__module__.startswith("rollflow.")]
    members = (
        vars(base) | inspect.get_annotations(base) for base in hidden if base not in described
    )
    return sorted({name for each in members for name in each if not name.startswith("_")})
