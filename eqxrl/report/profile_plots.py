"""Performance profiles: the share of runs above each normalised score."""

import numpy as np

from eqxrl.errors import InputError
from eqxrl.report.figures import BACKDROP, GREY, looks_of, sheet_of
from eqxrl.report.findings import Findings
from eqxrl.report.numbers import counted
from eqxrl.report.plots import best_first, marked

_MOST_STEPS = 200


def draw_profiles(findings: Findings, file_format: str, width: float | None) -> bytes:
    """Each method has the look of its learning curves."""
    by_method = findings.normalised.scores
    if not by_method:
        reasons = findings.normalised.left_out or ["Every seed did alike, so give a reference."]
        raise InputError(f"plot=profiles: no method has normalised scores. {' '.join(reasons)}")
    looks = looks_of([list(x) for x in best_first(findings.tasks, findings.measure).values()])
    everyone = np.concatenate([x for scores in by_method.values() for x in scores.values()])
    # A few runs far beyond a reference would squeeze all the others into a corner.
    lowest = min(0, np.quantile(everyone, 0.05, method="lower"))
    highest = max(1, np.quantile(everyone, 0.95, method="higher"))
    margin = 0.03 * (highest - lowest)
    steps = np.quantile(everyone, np.linspace(0, 1, _MOST_STEPS), method="nearest")
    ends = lowest - margin, highest + margin
    thresholds = np.union1d(np.clip(steps, *ends), ends)

    with sheet_of(1, width) as sheet:
        [axes], banded = sheet.panels, False
        profiles = {method: findings.profile(method, thresholds) for method in by_method}
        for method, (value, low, high) in profiles.items():
            look = looks.get(method, BACKDROP)
            axes.step(thresholds, value, where="post", **look)
            if method in looks:
                sheet.legend.append((marked(method, findings.runs_of(method)), look))
            if method in looks and low is not None and high is not None:
                band = {"color": look["color"], "alpha": 0.2, "linewidth": 0}
                axes.fill_between(thresholds, low, high, step="post", **band)
                banded = True
        if rest := len(by_method.keys() - looks.keys()):
            sheet.legend.append((f"{rest} more", {"color": GREY}))
        axes.set(xlim=ends, ylim=(-0.02, 1.02))
        sheet.label_axes(f"Normalised {findings.measure.basis}", "Share of runs above it")

        notes = [f"Over {counted(len(next(iter(by_method.values()))), 'env')}"]
        if not findings.has_references:
            notes.append("0 and 1 are each env's worst and best seed")
        if banded:
            notes.append("bands are 95% intervals")
        if missing := [method for method in findings.methods if method not in by_method]:
            notes.append(f"{counted(len(missing), 'method')} left out, with no score on some env")
        reasons = findings.why_no_interval(list(profiles.values()))
        return sheet.finish([f"{'; '.join(notes)}.", *reasons, *findings.conditions], file_format)
