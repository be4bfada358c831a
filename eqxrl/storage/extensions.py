"""Put a finished extension in the place of the run that it extends.

An extension trains as a run of its own, in a folder inside that run's, which it leaves untouched.
One rename commits it. Its files then move up, which a resume finishes after a kill. Until then,
readers find each file where it is.
"""

import secrets
import shutil
from pathlib import Path

from eqxrl.storage.files import (
    link_error,
    make_folder,
    read_json,
    refuse_links,
    sync_folder,
    write_json,
)
from eqxrl.storage.records import COMMITTED, SUMMARY, WINNER, read_summary

EXTENSION = "extension"


def commit(extension: Path) -> bool:
    """Unless some of it failed, or the run has gone. The caller holds the outer folder's lock."""
    folder = extension.parent
    if not _extends(extension, folder) or read_summary(extension)["resumable"]:
        return False
    for part in ("", WINNER):
        if _extends(extension / part, folder / part):
            _take_over(extension / part, folder / part)
    extension.rename(folder / COMMITTED)
    sync_folder(folder)
    settle(folder)
    return True


def _extends(later: Path, earlier: Path) -> bool:
    if not all((each / SUMMARY).exists() for each in (later, earlier)):
        return False
    return read_summary(later)["extends"] == read_summary(earlier)["id"]


def _take_over(later: Path, earlier: Path) -> None:
    summary = read_summary(later)
    for run, before in zip(summary["runs"], read_summary(earlier)["runs"], strict=True):
        run["snapshots"] = before["snapshots"] | run["snapshots"]
    write_json(later / SUMMARY, summary)
    if (later / "tensorboard").exists():  # its events begin with all the earlier points
        for events in list(earlier.glob("tensorboard/config*/seed*/events.out.tfevents.*.eqxrl")):
            events.unlink()


def settle(folder: Path) -> None:
    """Move up what has been committed, if anything has. The caller holds the folder's lock."""
    committed = folder / COMMITTED
    if not committed.exists():
        return
    refuse_links(folder)
    winner, former = committed / WINNER, folder / WINNER
    if (winner / SUMMARY).exists() and (former / SUMMARY).exists():
        _make_way(winner, former)
    _move_files(committed, folder.resolve())  # the user may have named the folder by a link
    shutil.rmtree(committed, ignore_errors=True)


def _make_way(winner: Path, former: Path) -> None:
    """With more steps another config may win, and then the former winner is kept beside it."""
    earlier_id = read_json(former / SUMMARY).get("id")  # `read_summary` would find the newer one
    if earlier_id not in (read_summary(winner)[name] for name in ("id", "extends")):
        set_aside(former)


def set_aside(winner: Path) -> None:
    winner.rename(winner.with_name(f"{WINNER}-earlier-{secrets.token_hex(2)}"))


def _move_files(source: Path, target: Path) -> None:
    """The summary goes last, since it vouches for the others."""
    if target.is_symlink():
        raise link_error(target)
    make_folder(target)
    for path in sorted(source.glob("[!.]*"), key=lambda path: path.name == SUMMARY):
        if path.is_dir() and not path.is_symlink():
            _move_files(path, target / path.name)
        else:
            path.replace(target / path.name)
    sync_folder(target)
