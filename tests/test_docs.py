"""The README's program, the links and the table of environment variables match the project."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def list_anchors(page):
    text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_first_readme_program_prints_the_output_in_its_comment(capsys):
    program = re.search(r"```python\n(.*?)```", PAGES[0].read_text(), re.DOTALL)[1]

    exec(program, {})

    assert capsys.readouterr().out == program.rpartition("# ")[2]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"


def test_every_environment_variable_is_documented():
    source = "".join(path.read_text() for path in ROOT.glob("graphconv/**/*.py"))
    table = (ROOT / "docs" / "environment.md").read_text()
    assert set(re.findall(r"GRAPHCONV_\w+", source)) == set(re.findall(r"GRAPHCONV_\w+", table))
