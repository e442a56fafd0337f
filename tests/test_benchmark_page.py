"""The command that writes the page of benchmarks. The benchmarks themselves are no tests."""

import importlib
import re
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "examples" / "benchmarks"


@pytest.fixture
def run(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module("run")


def test_every_block_names_a_part(run):
    names = re.findall(r"<!-- (\w+\.py) (\w+) -->", run.PAGE.read_text(encoding="utf-8"))
    assert len(names) == len(set(names)) > 0
    for script, part in names:
        assert f"\ndef {part}(" in (BENCHMARKS / script).read_text(encoding="utf-8")


def test_only_the_blocks_that_ran_are_replaced(run, monkeypatch, tmp_path):
    (tmp_path / "a.py").write_text(
        "import sys\n"
        "part = sys.argv[1]\n"
        f"print('here', '## ' + part, {{'good': 'new', 'skips': {run.NO_DATA!r}}}[part], sep='\\n')"
    )
    page, names = tmp_path / "page.md", ("machine", "a.py fails", "a.py good", "a.py skips")
    page.write_text("".join(f"prose\n<!-- {name} -->\nold\n\n<!-- end -->\n" for name in names))
    monkeypatch.setattr(run, "HERE", tmp_path)
    monkeypatch.setattr("sys.argv", ["run.py", "--page", str(page)])
    assert run.main() == 1
    kept = re.findall(r"prose\n<!--.*?-->\n(.*?)\n\n<!-- end", page.read_text(), re.DOTALL)
    assert kept == ["here", "old", "`a.py good`\n\nnew", "old"]
