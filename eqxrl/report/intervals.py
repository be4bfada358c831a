"""Which estimates get an interval, and why the others do not."""

from collections.abc import Iterable, Sequence

from eqxrl import stats
from eqxrl.results import Run, share_a_source

TOO_FEW = f"An interval needs at least {stats.FEWEST_SEEDS} seeds."
ONE_SOURCE = "Seeds that began from one source are not independent, and get no interval."


def if_independent(estimate: stats.Estimate, groups: Iterable[Sequence[Run]]) -> stats.Estimate:
    """The estimate, with its interval only if no group's seeds share a source."""
    return estimate._replace(low=None, high=None) if any(map(share_a_source, groups)) else estimate
