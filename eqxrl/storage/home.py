"""Where a job's folder is. It may be moved or deleted, and another run may take its path."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from eqxrl.storage.records import PLAN, SUMMARY

Result = TypeVar("Result")


class Home:
    """Follows a folder that is moved, and makes a new one in place of one that is deleted.

    Any thread may use it.

    Attributes:
        run_id: The id of the run that holds the folder, once one does.
        parent: For a folder inside another run folder, that one.
    """

    def __init__(self, path: Path, parent: "Home | None" = None) -> None:
        self.run_id: str | None = None
        self.parent = parent
        self._path = self._handle = path
        self._first_path = path.absolute()
        self._furnish: Callable[[Path], object] | None = None
        self._confirm: Callable[[Path], object] | None = None
        self._descriptors = contextlib.ExitStack()
        self._lock = threading.RLock()

    @property
    def path(self) -> Path:
        """The folder's path at this moment."""
        with self._lock:
            if self._furnish:
                self._find(self._furnish)
            elif self.parent:
                self._path = self._handle = self.parent.path / self._first_path.name
            return self._path

    @contextlib.contextmanager
    def held(
        self, run_id: str, furnish: Callable[[Path], object], confirm: Callable[[Path], object]
    ) -> Iterator[None]:
        """Keep track of the folder, which has that run's plan.

        `furnish` writes a plan elsewhere, and `confirm` is called before each write.
        """
        with self._descriptors:
            self._open(self.path)
            self.run_id, self._furnish, self._confirm = run_id, furnish, confirm
            try:
                yield
            finally:
                self._follow()
                self._furnish, self._confirm, self._handle = None, None, self._path

    def write(self, work: Callable[[Path], Result]) -> Result:
        """Call `work` with a path that leads to this folder even if it is moved meanwhile."""
        try:
            return self._attempt(work)
        except FileNotFoundError:  # it was deleted meanwhile
            return self._attempt(work)

    def _attempt(self, work: Callable[[Path], Result]) -> Result:
        with self._lock:
            path, handle = self.path, self._handle
            if self._confirm:
                self._confirm(path)
        try:
            return work(handle)
        except OSError as error:
            if error.filename is None:
                raise
            name = str(error.filename).replace(str(handle), str(path), 1)
            raise OSError(error.errno, error.strerror, name) from None

    def _open(self, path: Path) -> None:
        """Linux has a path to an open folder. Elsewhere, one that is moved counts as deleted."""
        self._path, self._handle = path, path.absolute()
        if Path("/proc/self/fd").is_dir():
            descriptor = os.open(path, os.O_RDONLY)
            self._descriptors.callback(os.close, descriptor)
            self._handle = Path(f"/proc/self/fd/{descriptor}")

    def _find(self, furnish: Callable[[Path], object]) -> None:
        if self._has_own_plan(self._handle):
            self._follow()
            return
        if self.parent:
            refuge = self.parent.path / self._first_path.name
        else:  # every process of the job chooses the same
            refuge = self._first_path.with_name(f"{self._first_path.name}-rescued-{self.run_id}")
            while self._is_taken(refuge):
                refuge = refuge.with_name(f"{refuge.name}-again")
        logging.getLogger("eqxrl").warning(
            f"{self._path} is gone, or is no longer this run's folder. The run goes on in {refuge}."
        )
        furnish(refuge)
        self._open(refuge)

    def _is_taken(self, folder: Path) -> bool:
        has_a_run = (folder / PLAN).exists() or (folder / SUMMARY).exists()
        return has_a_run and not self._has_own_plan(folder)

    def _has_own_plan(self, folder: Path) -> bool:
        try:
            with (folder / PLAN).open("rb") as plan:
                return f'"{self.run_id}"'.encode() in plan.read(256)  # the id comes first
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError:  # a network file system's word for a deleted folder varies
            if folder.is_dir():
                raise
            return False

    def _follow(self) -> None:
        if _is_same(self._path, self._handle):
            return
        moved = self._handle.resolve()
        if _is_same(moved, self._handle):
            logging.getLogger("eqxrl").warning(f"{self._path} is now {moved}. The run follows it.")
            self._path = moved
        elif self._has_own_plan(self._handle):  # another machine moved it, to a name unknown here
            self._path = self._handle


def _is_same(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except OSError:
        return False
