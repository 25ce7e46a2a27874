"""The links, settings and paths that the docs name exist. The system tier runs the examples."""

import re
import runpy
import tomllib

import pytest

from doc_pages import PAGES, code_blocks
from headrace import Config
from headrace.config.schema import settings_of
from paths import ROOT

TABLES = {"llm.engine_args", "llm.judge", "llm.rate_limit"}
for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def test_the_settings_page_is_current():
    page = runpy.run_path(ROOT / "docs/settings.py")["page"]()
    assert (ROOT / "docs/settings.md").read_text("utf-8") == page + "\n", "run `make docs`"


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)\)", (ROOT / "README.md").read_text("utf-8")))
    assert linked == {page.name for page in ROOT.glob("docs/*.md")}


@for_each_page
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text("utf-8"), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", text).replace(" ", "-").lower() for text in headings]
            assert anchor in slugs


@for_each_page
def test_every_setting_that_is_set_in_an_example_exists(page):
    named = set(re.findall(r"[ `'](?!self)([a-z]+\.[a-z_.]+) ?=", page.read_text("utf-8")))
    examples = [block.text for block in code_blocks(page) if block.language == "toml"]
    for example in [text for text in examples if not text.startswith("[[rule]]")]:
        for section, table in tomllib.loads(example).items():
            named |= {f"{section}.{key}" for key in table} if isinstance(table, dict) else {section}
    named = {re.sub(r"^(stop_at|eval\.data)\..+", r"\1", name) for name in named}  # users' own keys
    assert named <= {*settings_of(Config), *TABLES, "section.key"}


@for_each_page
def test_every_setting_that_is_named_in_the_text_exists(page):
    settings = set(settings_of(Config))
    sections = {name.partition(".")[0] for name in settings if "." in name}
    dotted = re.findall(r"`([a-z]+\.[a-z_.]+)`", page.read_text("utf-8"))
    named = {name for name in dotted if name.partition(".")[0] in sections}
    files = {name for name in named if name.endswith((".py", ".json", ".jsonl"))}
    assert named - files <= {*settings, *TABLES}


@for_each_page
def test_every_path_into_the_repository_exists(page):
    paths = re.findall(r"`((?:src|tests|benchmarks)/[\w./]+)`", page.read_text("utf-8"))
    assert [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.parametrize("name", ["architecture.md", "contributing.md"])
def test_every_source_file_that_the_developers_pages_name_exists(name):
    paths = re.findall(r"`((?!tests|src)\w+/[\w./]*)`", (ROOT / "docs" / name).read_text("utf-8"))
    source = ROOT / "src/headrace"
    assert [path for path in paths if not any(source.rglob(path.rstrip("/")))] == []
