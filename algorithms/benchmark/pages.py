"""A page of results whose entries can be measured again one by one."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from algorithms import machine


class Page(NamedTuple):
    name: str
    title: str
    note: str
    header: list[str]
    entries: list[str]


def update_page(
    page: Page, folder: Path, entries: Iterable[str], measure: Callable[[str], list[list[str]]]
) -> None:
    """Measure these entries, saving each as it ends. The page keeps its others."""
    path = folder / f"{page.name}.json"
    stored = json.loads(path.read_bytes()) if path.exists() else {}
    origin = f"{machine.describe_machine()}; code {machine.fingerprint('benchmark/*.py')}"
    text = ""
    for entry in entries:
        stored[entry] = {"origin": origin, "rows": measure(entry)}
        stored = {name: stored[name] for name in page.entries if name in stored}
        path.write_text(json.dumps(stored) + "\n")
        text = _render(page, stored)
        path.with_suffix(".md").write_text(text, "utf-8")
    print(text)


def _render(page: Page, stored: dict[str, dict]) -> str:
    rows, by_origin = [], defaultdict(list)
    for name, entry in stored.items():
        rows += entry["rows"]
        by_origin[entry["origin"]].append(name)
    credits = [
        f"Written by `python scripts/benchmark.py` on {origin}"
        + (f", for {', '.join(names)}." if len(by_origin) > 1 else ".")
        for origin, names in by_origin.items()
    ]
    table = machine.markdown_table(page.header, rows)
    return "\n\n".join([f"# {page.title}", page.note, table, *credits]) + "\n"
