"""One verdict and one page from all the parts in a folder."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from algorithms.parity.levels import LEVELS, differs_from_linen
from algorithms.parity.store import Row, Store

Plan = dict[str, list[str]]
"""The names of the parts of each level."""


class Verdict(NamedTuple):
    failed: bool
    complete: bool
    text: str


def _current_rows(store: Store, plan: Plan) -> Iterator[tuple[str, Row]]:
    """The rows that today's programs gave on this machine, each with its level."""
    for level, parts in plan.items():
        for part in parts:
            if store.is_current(level, part):
                yield from ((level, row) for row in store.rows(level, part))


def results_differ(store: Store, plan: Plan) -> bool:
    # The rows first, so that only a part that failed has its programs lowered.
    return any(
        differs_from_linen(level, row) and store.is_current(level, part)
        for level, parts in plan.items()
        for part in parts
        for row in store.rows(level, part)
    )


def overall_verdict(store: Store, plan: Plan, skipped: list[str]) -> Verdict:
    found: dict[str | None, Plan] = defaultdict(lambda: defaultdict(list))
    for level, row in _current_rows(store, plan):
        for verdict in LEVELS[level].verdicts(row):
            found[verdict][level].append(row["part"])
    for level, parts in plan.items():
        for part in parts:
            if not store.is_current(level, part):
                found["stale" if part in store.parts(level) else "missing"][level].append(part)

    def named(kind: str) -> str:
        names = []
        for level, parts in found[kind].items():
            whole = kind in ("missing", "stale") and parts == plan[level]
            names.append(level if whole else f"{level} ({', '.join(dict.fromkeys(parts))})")
        return ", ".join(names)

    complete = not (found["missing"] or found["stale"])
    if found["fail"]:
        sentences = [f"Failed: {named('fail')}."]
    elif not complete:
        sentences = ["Incomplete, with no failure so far."]
    else:
        sentences = ["Passed."]
    labels = {
        "inconclusive": "Inconclusive",
        "missing": "Missing",
        "stale": "Not counted, being from other programs or another machine",
    }
    sentences += [f"{label}: {named(kind)}." for kind, label in labels.items() if found[kind]]
    sentences += [f"Skipped because its extra is not installed: {level}." for level in skipped]
    return Verdict(bool(found["fail"]), complete, " ".join(sentences))


def write_section(store: Store, level: str, parts: list[str]) -> str:
    """A level's tables, from whichever of `parts` are stored. Its plot is saved beside them."""
    records = store.parts(level)
    stored = [part for part in parts if part in records]
    if not stored:
        return ""
    by_origin = defaultdict(list)
    for part in stored:
        by_origin[records[part]["origin"], store.is_current(level, part)].append(part)
    lines = []
    for (origin, is_current), names in by_origin.items():
        minutes = sum(records[part]["seconds"] for part in names) / 60
        which = "" if is_current else f"**Not counted** ({', '.join(names)}): "
        lines.append(f"{which}{origin}. The parts took {minutes:.1f} minutes.")
    title, section, _, plot = LEVELS[level]
    rows = [row for part in stored for row in store.rows(level, part)]
    if plot:
        plot(rows, store.folder / f"{level}.png")
    return "\n\n".join([f"## {title}", *lines, section(rows)])


def write_page(store: Store, verdict: Verdict, sections: list[str]) -> None:
    heading = "# Parity with Flax/Linen\n\nWritten by `python scripts/parity.py`."
    text = "\n\n".join([heading, verdict.text, *filter(None, sections)])
    (store.folder / "parity.md").write_text(text + "\n", "utf-8")
