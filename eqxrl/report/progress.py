"""Progress on standard error: a bar on a terminal, plain lines anywhere else."""

import datetime
import threading
import time
from collections.abc import Hashable
from typing import Any, Self

import rich.console
import rich.progress

from eqxrl.errors import printable
from eqxrl.report.formatting import compact, score
from eqxrl.settings import show

_LONGEST_SILENCE_SECONDS = 60
_MOST_NETWORKS_LISTED = 3


class Progress:
    """Announces compilation on entry. Any thread may `advance` it."""

    def __init__(self, title: str, total_steps: int, *, enabled: bool) -> None:
        self._title, self._total, self._done = title, total_steps, 0
        self.steps_trained = 0
        self._console = rich.console.Console(
            stderr=True, quiet=not enabled, markup=False, highlight=False, soft_wrap=True
        )
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=None),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=self._console,
            redirect_stdout=False,
        )
        self._live = enabled and self._console.is_interactive
        self._task = self._bar.add_task("", total=total_steps)
        self._returns: dict[Hashable, tuple[float, int]] = {}  # each block's sum and count
        self._lock = threading.Lock()
        self._began = self._last_line = time.perf_counter()

    def __enter__(self) -> Self:
        self._console.print(f"Compiling {printable(self._title)}...")
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._bar.stop()

    def skip(self, steps: int) -> None:
        """Count steps that were taken before a resume, and so are no part of the rate."""
        with self._lock:
            self._done += steps

    def advance(self, steps: int, block: Hashable, returns: list[float]) -> None:
        """Count `steps` more, and take `returns` as the latest of the seeds in `block`."""
        with self._lock:
            now, tenths = time.perf_counter(), 10 * self._done // self._total
            self._done += steps
            self.steps_trained += steps
            self._returns[block] = sum(returns), len(returns)
            if not self.steps_trained:  # the clock starts with the first block, once it is compiled
                self._began = self._last_line = now
            elif self._live:
                self._bar.start()
                self._bar.update(self._task, completed=self._done, description=self._line(now))
            elif (
                10 * self._done // self._total > tenths
                or now - self._last_line > _LONGEST_SILENCE_SECONDS
            ):
                self._console.print(self._line(now))
                self._last_line = now

    def _line(self, now: float) -> str:
        total, count = map(sum, zip(*self._returns.values(), strict=True))
        rate = self.steps_trained / (now - self._began)
        left = datetime.timedelta(seconds=round((self._total - self._done) / rate))
        return (
            f"{100 * self._done // self._total:3d}%  "
            f"return {score(total / count if count else None):>6}  "
            f"{compact(rate):>5} steps/s  {left} left"
        )


def describe_networks(configs: list[dict[str, Any]]) -> str:
    """One line for the networks that these configs ask for, which a settings file need not show."""
    networks = list(dict.fromkeys(map(_describe_network, configs)))
    if len(networks) > _MOST_NETWORKS_LISTED:
        networks[_MOST_NETWORKS_LISTED:] = [f"and {len(networks) - _MOST_NETWORKS_LISTED} more"]
    return f"Network{'s' if len(networks) > 1 else ''}: {'; '.join(networks)}"


def _describe_network(settings: dict[str, Any]) -> str:
    kind, memory, size = (settings.get(name) for name in ("network", "memory", "memory_size"))
    parts = [show(kind) if kind else "the agent's own"]
    if memory:
        parts.append(f"{show(memory)} memory" + (f" of {show(size)}" if size else ""))
    elif kind and not show(kind).startswith("<"):  # a user's own network may have any
        parts.append("no memory")
    if (sizes := settings.get("hidden_sizes")) is not None:
        parts.append(f"hidden sizes {show(sizes)}")
    if (depth := settings.get("frame_stack", 1)) != 1:
        parts.append(f"{show(depth)} frames")
    if settings.get("channels_first"):
        parts.append("channels first")
    if activation := settings.get("activation"):
        parts.append(show(activation))
    return printable(", ".join(parts))
