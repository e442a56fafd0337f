"""Run the benchmarks that docs/benchmarks.md marks, and write their tables into it.

A block of the page runs from ``<!-- script.py part -->`` to ``<!-- end -->``. Each part gets a
process of its own, and its block is replaced as soon as it has finished.
"""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
from pathlib import Path

from common import NO_DATA

HERE = Path(__file__).resolve().parent
PAGE = HERE.parents[1] / "docs" / "benchmarks.md"
_START, _END = re.compile(r"<!-- (\w+\.py \w+) -->"), "<!-- end -->"


def replaced(page: str, name: str, text: str) -> str:
    before, start, rest = page.partition(f"<!-- {name} -->")
    return f"{before}{start}\n{text.strip()}\n\n{rest[rest.index(_END) :]}"


def measure(name: str, data: Path | None) -> tuple[str, str]:
    """The machine, and the part's tables."""
    script, part = name.split()
    command = [sys.executable, str(HERE / script), part, *(["--data", str(data)] if data else [])]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, encoding="utf-8").stdout
    machine, _, tables = output.partition(f"## {part}\n")
    return machine, tables


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="such as speed.py, or 'speed.py tall'")
    parser.add_argument("--data", type=Path, help="the data folder; without it some blocks stay")
    parser.add_argument("--page", type=Path, default=PAGE)
    arguments = parser.parse_args()
    names = _START.findall(arguments.page.read_text(encoding="utf-8"))
    if unknown := set(arguments.only) - {*names, *(name.split()[0] for name in names)}:
        parser.error(f"the page has no block for {sorted(unknown)}; it has {names}")
    failed = []
    for name in names:
        if arguments.only and not {name, name.split()[0]} & set(arguments.only):
            continue
        print(name, flush=True)
        try:
            machine, tables = measure(name, arguments.data)
        except subprocess.CalledProcessError:
            failed.append(name)
            continue
        if NO_DATA not in tables:
            page = arguments.page.read_text(encoding="utf-8")
            page = page if arguments.only else replaced(page, "machine", machine)
            label = f"`{name}`" if machine.strip() in page else f"`{name}`, on {machine.strip()}"
            page = replaced(page, name, f"{label}\n\n{tables.strip()}")
            arguments.page.write_text(page, encoding="utf-8")
    if failed:
        print(f"These failed, and keep their old tables: {failed}", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
