"""The policies that a run keeps on its way."""

import re
from collections import defaultdict
from pathlib import Path

import safetensors

from eqxrl.results import BEST
from eqxrl.storage.files import stored_checksum

SNAPSHOTS = "snapshots"

Listing = dict[tuple[int, int], dict[str, str]]
"""By config and seed: each snapshot's label, which is its step or `best`, and its checksum."""


def snapshot_path(config: int, seed: int, label: str) -> str:
    stage = label if label == BEST else f"step{label}"
    return f"{SNAPSHOTS}/config{config}-seed{seed}-{stage}.safetensors"


def list_snapshots(folder: Path) -> Listing:
    listing: Listing = defaultdict(dict)
    for path in sorted((folder / SNAPSHOTS).glob("config*.safetensors")):
        if found := re.fullmatch(rf"config(\d+)-seed(\d+)-(?:step(\d+)|{BEST})", path.stem):
            listing[int(found[1]), int(found[2])][found[3] or BEST] = checksum_of(path)
    return dict(listing)


def checksum_of(path: Path) -> str:
    """A damaged snapshot must not cost a run its results. It is named when it is read."""
    try:
        return stored_checksum(path)
    except (safetensors.SafetensorError, KeyError, OSError, TypeError):
        return "unreadable"
