"""The manual is true of the code: its generated pages, its links and its guides' commands."""

import ast
import re
import runpy
import shlex
import subprocess
from pathlib import Path

import pytest

from docs import generate
from heldout import catalogue, cli
from heldout_callbacks import catalogue as guards
from tests.runs.samples import REPOSITORY

GUIDES = sorted((REPOSITORY / "docs/guides").glob("*.md"))
PAGES = [*REPOSITORY.glob("*.md"), *sorted((REPOSITORY / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"# (\w+\.(?:py|yaml))\n")
FINDING = re.compile(r"^(?:error|warning|note) \[[\w-]+\]", re.MULTILINE)
VERDICT = re.compile(r"  (better|worse|unclear)\b")  # in a table's column


def read(page):
    return page.read_text(encoding="utf-8")


def test_the_reference_is_what_make_docs_writes():
    for path, text in generate.pages().items():
        assert read(path) == text, "run `make docs`"


def test_the_catalogue_lists_just_the_checks_that_the_source_has():
    texts, reported = set(), set()
    for path in (REPOSITORY / "template/heldout").rglob("*.py"):
        for node in () if path.name == "catalogue.py" else ast.walk(ast.parse(read(path))):
            if isinstance(node, ast.Constant):
                texts.add(node.value)
            elif (
                isinstance(node, ast.Call) and node.args and isinstance(node.args[0], ast.Constant)
            ):
                makes_a_finding = re.search("(?i)(finding|note|warning)$", ast.unparse(node.func))
                if makes_a_finding and re.fullmatch("[a-z-]+", node.args[0].value):
                    reported.add(node.args[0].value)
    listed = {check for summaries in catalogue.CHECKS.values() for check in summaries}
    assert reported - listed - guards.CHECKS.keys() == set()
    assert listed - texts == set()
    assert {entry.kind for entry in guards.CHECKS.values()} <= generate.GUARD_TITLES.keys()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", BLOCK.sub("", read(page))):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []


def commands(block):
    """Each `$ command` of a console block, with the output that is shown below it."""
    for part in re.split(r"^\$ ", block.replace("\\\n", ""), flags=re.MULTILINE)[1:]:
        command, _, shown = part.partition("\n")
        yield command, shown


def run(command):
    """The exit status. Python runs in this process, as a new one would spend seconds on imports."""
    program, *words = shlex.split(command)
    try:
        if program == "heldout":
            cli.main(words)
        elif program == "python":
            runpy.run_path(words[0], run_name="__main__")
        else:
            return subprocess.run([program, *words]).returncode
    except SystemExit as stop:
        return stop.code
    return 0


@pytest.mark.parametrize(
    "guide", [guide for guide in GUIDES if "```console" in read(guide)], ids=lambda path: path.stem
)
def test_a_guides_commands_do_what_it_shows(guide, capfd, monkeypatch):
    """A block whose first line is `# name.py` is saved as that file. Numbers may differ."""
    monkeypatch.setenv("WANDB_MODE", "disabled")
    for language, block in BLOCK.findall(read(guide)):
        named = FILE_NAME.match(block)
        if named:
            Path(named[1]).write_text(block, encoding="utf-8")
        if language != "console":
            continue
        for command, shown in commands(block):
            code = run(command)
            output = "".join(capfd.readouterr())
            # An audit exits 0 whatever it finds.
            fails = re.search(r"^error\b", shown, re.MULTILINE) and " audit " not in command
            assert bool(code) == bool(fails), f"$ {command}\n{output}"
            assert set(FINDING.findall(shown)) <= set(FINDING.findall(output)), output
            assert VERDICT.findall(shown) == VERDICT.findall(output), output
