"""A folder of results, filled part by part. Each part records what it was measured with."""

import json
import os
from pathlib import Path
from typing import Any

from algorithms import machine

Row = dict[str, Any]

_SOURCES = ["*.py", "ppo/*.py", "dqn/*.py", "parity/**/*.py", "parity/**/*.json", "*/serving.py"]


def current_origin() -> str:
    """Results add up to one verdict only where this is the same."""
    flags = os.environ.get("XLA_FLAGS", "").strip()
    origin = f"{machine.describe_machine()}; code {machine.fingerprint(*_SOURCES)}"
    return f"{origin}; `XLA_FLAGS={flags}`" if flags else origin


class Store:
    """`LEVEL.json` holds `results`, whose rows name their part, and each part's origin and time."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.origin = current_origin()

    def linen_path(self, case: str) -> Path:
        return self.folder / "linen_curves" / f"{case}.json"

    def rows(self, level: str, part: str) -> list[Row]:
        return [row for row in self._load(level)[1] if row["part"] == part]

    def parts(self, level: str) -> dict[str, dict[str, Any]]:
        return self._load(level)[0]

    def is_current(self, level: str, part: str) -> bool:
        return self.parts(level).get(part, {}).get("origin") == self.origin

    def save(self, level: str, part: str, rows: list[Row], seconds: float) -> None:
        parts, stored = self._load(level)
        parts[part] = {"origin": self.origin, "seconds": round(seconds, 1)}
        results: Any = [row for row in stored if row["part"] != part]
        results += [{"part": part, **row} for row in rows]
        if level == "returns":
            results = {row["part"]: row for row in results}
        # Through another file, so that an interrupted run keeps its finished parts.
        draft = self.folder / f"{level}.draft"
        record = {"parts": parts, "results": results}
        draft.write_text(json.dumps(record, default=lambda scalar: scalar.item()) + "\n")
        draft.replace(self.folder / f"{level}.json")

    def _load(self, level: str) -> tuple[dict[str, dict[str, Any]], list[Row]]:
        path = self.folder / f"{level}.json"
        record = json.loads(path.read_bytes()) if path.exists() else {}
        results = record.get("results", [])
        if isinstance(results, dict):
            results = [{"part": part, **row} for part, row in results.items()]
        return record.get("parts", {}), [row for row in results if "part" in row]
