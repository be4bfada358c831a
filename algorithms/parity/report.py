"""The suite's results as tables."""

from collections.abc import Callable

import numpy as np

from algorithms.machine import markdown_table
from algorithms.parity import equivalence, resampling
from algorithms.parity.arithmetic import TOLERANCE
from algorithms.parity.store import Row
from algorithms.parity.throughput import LEAST_SPEED, MOST_MEMORY
from algorithms.rounds import show_ratio
from eqxrl.report.formatting import compact, score
from eqxrl.stats import iqm

_VERDICTS = {"pass": "pass", "fail": "**FAIL**", "inconclusive": "*inconclusive*", None: ""}


def _passed(check: Row) -> str:
    return _VERDICTS["pass" if check["passed"] else "fail"]


def _both(values: dict[str, float], style: Callable[[float], str]) -> str:
    return f"{style(values['eqxrl'])} / {style(values['Linen'])}"


def _table(rows: list[dict[str, str]]) -> str:
    return markdown_table(list(rows[0]), [list(row.values()) for row in rows])


def arithmetic_section(checks: list[Row]) -> str:
    rows = [[x["case"], x["quantity"], f"{x['error']:.1e}", _passed(x)] for x in checks]
    return markdown_table(["case", "quantity", "relative error", f"within {TOLERANCE:.0e}"], rows)


def lock_step_section(checks: list[Row]) -> str:
    rows = [
        [x["case"], x["quantity"], f"{x['error']:.2g}", f"{x['limit']:.2g}", _passed(x)]
        for x in checks
    ]
    return markdown_table(["case", "quantity", "error", "limit", "verdict"], rows)


def returns_section(cases: list[Row]) -> str:
    rows = [
        {
            "case": case["part"],
            "sides (seeds)": " − ".join(f"{s} ({len(case['curves'][s])})" for s in x["sides"]),
            "score": x["score"],
            "IQMs": f"{score(x['candidate'])}, {score(x['reference'])}",
            "difference, 90%": f"{x['low']:+.3g} to {x['high']:+.3g}",
            "margin": f"±{x['margin']:.3g}",
            "adjusted p": f"{x['adjusted_p']:.2g}",
            "verdict": _VERDICTS[x["verdict"]],
        }
        for case in cases
        for x in case["verdicts"]
    ]
    parts = ["![Learning curves](returns.png)", _table(rows), _significance(cases)]
    parts += [_sources(case) for case in cases if case.get("sources")]
    whole = {
        case["part"]: case["curves"]
        for case in cases
        if all(np.isfinite(curves).all() for curves in case["curves"].values())
    }
    if whole:
        parts.append(_failure_rates(resampling.failure_rates(whole)))
    return "\n\n".join(parts)


def _sources(case: Row) -> str:
    """Each source with its own final return, so that one can see whether they agree."""
    finals, described = np.array(case["curves"]["PureJaxRL"])[:, -1], []
    for source in case["sources"]:
        own, finals = np.split(finals, [source["rows"]])
        final = score(float(iqm(own)))
        described.append(f"{len(own)} from {source['source']} (final IQM {final})")
    return f"PureJaxRL's curves in {case['part']} are {', and '.join(described)}."


def _significance(cases: list[Row]) -> str:
    significant = [
        f"{case['part']} ({' − '.join(x['sides'])}, {x['score']})"
        for case in cases
        for x in case["verdicts"]
        if x["significant"]
    ]
    rule = (
        f"Allowing for the suite's {equivalence.COMPARISONS} comparisons "
        f"(adjusted p below {equivalence.FALSE_ALARMS})"
    )
    if significant:
        return f"{rule}, these differences are significant: {', '.join(significant)}."
    return f"{rule}, no difference is significant."


def _failure_rates(rates: resampling.FailureRates) -> str:
    note = (
        f"When all sides are resampled from the reference's curves, {resampling.REPEATS:,} times, "
        f"some case fails **{rates.sound_suite:.1%}** of the time. The table gives each case's "
        "failure rate, also with eqxrl's curves lowered by a share of their range."
    )
    header = ["case", *(f"{x:.0%} lower" if x else "no difference" for x in resampling.SHIFTS)]
    rows = [[name, *(f"{x:.1%}" for x in shares)] for name, shares in rates.by_case.items()]
    return f"{note}\n\n{markdown_table(header, rows)}"


def _race_verdict(race: Row) -> str:
    too_large = race["verdict"] == "fail" and race["memory_ratio"] > MOST_MEMORY
    return _VERDICTS[race["verdict"]] + (" on memory" if too_large else "")


def throughput_section(races: list[Row]) -> str:
    verdicts, figures = [], []
    for x in races:
        race = {"case": x["case"], "mode, seeds": f"`{x['mode']}` {x['seeds']}"}
        gains = x.get("gain_from_cores")  # only a pinned row has them
        race["cores"] = "1" if gains else "all"
        verdicts.append(
            race
            | {
                "speed ratio, 95%": show_ratio(x["ratio"]),
                "rounds": str(x["ratio"]["rounds"]),
                "memory ratio": f"{x['memory_ratio']:.2f}",
                "verdict": _race_verdict(x),
                "all cores over one, eqxrl": show_ratio(gains["eqxrl"]) if gains else "",
                "all cores over one, Linen": show_ratio(gains["Linen"]) if gains else "",
            }
        )
        figures.append(
            race
            | {
                "steps/s": _both(x["steps_per_second"], compact),
                "MFLOP per step": f"{x['flops_per_step'] / 1e6:.2f}",
                "share of the cores' peak": _share_of_peak(x),
                "compile s": _both(x["compile_seconds"], "{:.1f}".format),
                "peak MiB": _both(x["peak_mebibytes"], "{:.0f}".format),
            }
        )
    rule = (
        f"A race fails if its whole interval is below {LEAST_SPEED}, or its memory ratio is above "
        f"{MOST_MEMORY:.2f}. A process's peak scatters, so a ratio above that is measured twice "
        "more, and the median is judged and shown. The MiB further down are the first reading. "
        "`run` is compared with Linen's `vmap`. In rows with 1 core, both "
        "sides are pinned to one core, and there is no verdict. Those rows also give each side's "
        "speed-up from using all cores, measured in the same rounds."
    )
    pairs = "Pairs of figures are eqxrl / Linen."
    return "\n\n".join(
        ["![Speed ratios](throughput.png)", rule, _table(verdicts), pairs, _table(figures)]
    )


def _share_of_peak(race: Row) -> str:
    if not (peak := race["peak_flops_per_second"]):
        return ""
    shares = _both(race["steps_per_second"], lambda x: f"{x * race['flops_per_step'] / peak:.0%}")
    return f"{shares} of {peak / 1e9:.0f} GFLOP/s"


def command_section(runs: list[Row]) -> str:
    rows = [
        {
            "`scripts/ppo.py`": x["case"],
            "time ratio, 95%": show_ratio(x["ratio"]),
            "rounds": str(x["ratio"]["rounds"]),
            "seconds, eqxrl / Linen": _both(x["seconds"], "{:.1f}".format),
        }
        for x in runs
    ]
    return _table(rows)
