"""Keep what is read and written inside a run folder, which may come from someone else."""

import contextlib
import os
from pathlib import Path

from eqxrl.errors import InputError

# Any other file is only ever replaced by a rename, which follows no link.
_FILES = ("summary.json", "metrics.csv", "config.yaml", "start.safetensors")
_TREES = ("checkpoint", "policies", "snapshots", "states", "tensorboard")
_RUN_FOLDERS = ("winner", "extension", ".extended")
_OF_WANDB = "wandb"  # which keeps links of its own in there


def refuse_links(folder: Path) -> None:
    """Each part that eqxrl opens must be a plain file or folder. The user's own may be anything."""
    waiting = [(folder, True)]
    while waiting:
        parent, is_run_folder = waiting.pop()
        for entry in _entries(parent):
            name = entry.name
            is_ours = name in (*_FILES, *_TREES, *_RUN_FOLDERS, _OF_WANDB)
            if is_run_folder and not (is_ours or name.startswith((".lock", ".lease"))):
                continue
            if entry.is_dir(follow_symlinks=False):
                if name != _OF_WANDB or not is_run_folder:
                    waiting.append((Path(entry), is_run_folder and name in _RUN_FOLDERS))
            elif not entry.is_file(follow_symlinks=False) and os.path.lexists(entry):
                raise link_error(Path(entry))


def link_error(path: Path) -> InputError:
    kind = "a link" if path.is_symlink() else "a pipe or a device"
    return InputError(
        f"{path} is {kind}, and eqxrl opens none in a run folder. If you trust it, put a copy of "
        "its content in its place."
    )


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    """One that is missing or unreadable is named by whatever needs it."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return list(entries)
    return []
