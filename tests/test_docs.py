import re

import pytest

from mlx_referee.cli.commands import REFEREE
from mlx_referee.errors import Code
from mlx_referee.formats.faults import load_schema
from support.challenges import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def test_every_command_is_documented():
    page = (ROOT / "docs/commands.md").read_text()
    assert [name for name in REFEREE if not re.search(f"`{name}[ `]", page)] == []


def test_every_failure_code_is_documented():
    page = (ROOT / "docs/contestants.md").read_text()
    assert [code for code in Code if f"| `{code}` |" not in page] == []


def test_every_challenge_key_is_documented():
    names = ("challenge", "draft", "review", "leaderboard")
    schema = load_schema("challenge")
    page = "".join((ROOT / f"docs/{name}.md").read_text() for name in names)
    for table, rule in schema["properties"].items():
        definition = schema["$defs"].get(rule.get("$ref", "").split("/")[-1], {})
        for key in definition.get("properties", ()):
            assert f"`{table}.{key}`" in page or f"| `{key}` |" in page, f"{table}.{key}"


def test_every_scenario_key_is_documented():
    page = (ROOT / "docs/generate.md").read_text()
    keys = load_schema("challenge")["$defs"]["Scenario"]["properties"]
    assert [key for key in keys if f"`{key}`" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
