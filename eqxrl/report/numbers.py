"""Numbers as people read them."""

import math


def compact(count: float) -> str:
    """1500 as `1.5k`, and 2e6 as `2M`."""
    count = float(f"{count:.3g}")
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(count) >= size:
            return f"{count / size:.3g}{suffix}"
    return f"{count:.3g}"


def score(value: float | None) -> str:
    """A return to about four figures, or a dash where there is none."""
    if value is None or math.isnan(value):
        return "-"
    return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def share(value: float) -> str:
    """A probability or a normalised score."""
    return f"{value:z.2f}"
