"""A folder of results, filled part by part. Each part records what it was measured with."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from algorithms import machine

Row = dict[str, Any]


class Store:
    """`LEVEL.json` holds `results`, whose rows name their part, and a record of each part.

    Attributes:
        origin: The machine, the versions and XLA's flags.
        digest: From a level and a part to the hash of its programs and settings as they are now.
    """

    def __init__(self, folder: Path, digest: Callable[[str, str], str]) -> None:
        self.folder = folder
        self.origin = machine.describe_process()
        self.digest = functools.cache(digest)

    def linen_path(self, case: str) -> Path:
        return self.folder / "linen_curves" / f"{case}.json"

    def rows(self, level: str, part: str) -> list[Row]:
        return [row for row in self._load(level)[1] if row["part"] == part]

    def parts(self, level: str) -> dict[str, dict[str, Any]]:
        return self._load(level)[0]

    def is_current(self, level: str, part: str) -> bool:
        """Results add up to one verdict only where this holds."""
        record = self.parts(level).get(part, {})
        # The origin first, because a digest takes seconds.
        return record.get("origin") == self.origin and record["digest"] == self.digest(level, part)

    def save(self, level: str, part: str, rows: list[Row], seconds: float) -> None:
        parts, stored = self._load(level)
        digest = self.digest(level, part)
        parts[part] = {"origin": self.origin, "digest": digest, "seconds": round(seconds, 1)}
        results: Any = [row for row in stored if row["part"] != part]
        results += [{"part": part, **row} for row in rows]
        if level == "returns":
            results = {row["part"]: row for row in results}
        machine.write_json(self.folder / f"{level}.json", {"parts": parts, "results": results})

    def _load(self, level: str) -> tuple[dict[str, dict[str, Any]], list[Row]]:
        path = self.folder / f"{level}.json"
        record = json.loads(path.read_bytes()) if path.exists() else {}
        results = record.get("results", [])
        if isinstance(results, dict):
            results = [{"part": part, **row} for part, row in results.items()]
        return record.get("parts", {}), [row for row in results if "part" in row]
