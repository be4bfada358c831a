"""Count the steps of a compiled program, which XLA's runtime calls thunks, from its dump."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

_THUNK = re.compile(r"(?P<number>\d+): k(?P<kind>\w+)")
_HEADING = re.compile(r"(body|\w*branch\w*):")


class Counts(NamedTuple):
    waits: int = 0
    """Times that the host must read a value from the device before it can go on."""
    kernels: int = 0
    """What the device runs: kernels, library calls and copies."""
    launches: int = 0
    """What the host starts: the same, except that a whole command buffer is one."""


def count_dump(folder: Path) -> Counts:
    def read(ending: str) -> str:
        [path] = folder.glob(f"*{ending}.txt")
        return path.read_text()

    trips = trip_counts(read("gpu_after_optimizations"), read("thunk_metadata"))
    return count_listing(read("thunk_sequence_after_thunk_passes"), trips)


def trip_counts(program: str, metadata: str) -> dict[int, int]:
    """The length of each loop that has a known one, by its thunk's number."""
    by_name = {}
    for line in program.splitlines():
        if length := re.search(r'"known_trip_count":\{"n":"(\d+)"', line):
            by_name[line.partition("%")[2].split()[0]] = int(length[1])
    thunks = re.findall(r'profile_annotation: "([^"]*)"\s*thunk_id: (\d+)', metadata)
    return {int(number): by_name[name] for name, number in thunks if name in by_name}


def count_listing(listing: str, trips: dict[int, int]) -> Counts:
    """The counts of an indented list of thunks."""
    lines = [
        x for x in listing.splitlines() if _THUNK.match(x.strip()) or _HEADING.match(x.strip())
    ]
    if not lines:
        raise ValueError("XLA's dump lists no thunks. Its format may have changed.")
    return _count_sequence(lines, trips)


def _count_sequence(lines: list[str], trips: dict[int, int]) -> Counts:
    return _total(_count_thunk(first, inside, trips) for first, inside in _outermost(lines))


def _count_thunk(line: str, inside: list[str], trips: dict[int, int]) -> Counts:
    [(number, kind)] = _THUNK.findall(line)
    # What comes before any heading, such as a loop's predicate, and then what is under each.
    unnamed, parts = [], []
    for first, rest in _outermost(inside):
        if _HEADING.match(first.strip()):
            parts.append(_count_sequence(rest, trips))
        else:
            unnamed.append(_count_thunk(first, rest, trips))
    own = _total(unnamed)
    match kind:
        case "CommandBuffer":
            return Counts(kernels=own.kernels, launches=1)
        case "While" if int(number) in trips:
            return Counts(*(trips[int(number)] * each for each in parts[0]))
        case "While":
            raise ValueError(
                f"Thunk {number} is a loop of unknown length: the host would wait at each turn, "
                "and its kernels cannot be counted."
            )
        case "Conditional":
            longest = Counts(*map(max, zip(*parts, strict=True)))
            return _total([longest, Counts(waits=1)])
        case "AsyncDone":
            return Counts()
    return own if inside else Counts(kernels=1, launches=1)


def _outermost(lines: list[str]) -> list[tuple[str, list[str]]]:
    """Each line that no other encloses, with the lines that it does."""
    groups: list[tuple[str, list[str]]] = []
    for line in lines:
        if groups and _indent(line) > _indent(groups[-1][0]):
            groups[-1][1].append(line)
        else:
            groups.append((line, []))
    return groups


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _total(counts: Iterable[Counts]) -> Counts:
    return Counts(*map(sum, zip(*counts, strict=True)))
