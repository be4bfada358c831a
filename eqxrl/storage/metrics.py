"""A run folder's `metrics.csv`."""

import csv
import io
from collections import defaultdict
from pathlib import Path

import numpy as np
from jaxtyping import Shaped

from eqxrl.results import Runs
from eqxrl.storage.files import damaged, read_bytes

_FIRST_METRICS = ["episodes", "episode_return", "episode_length"]


def metrics_csv(runs: Runs) -> str:
    others = {name for run in runs for name in run.metrics} - set(_FIRST_METRICS)
    text = io.StringIO()
    names = [*_FIRST_METRICS, *sorted(others)]
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["config", "seed", "step", *names])
    for run in runs:
        missing = np.full(len(run.steps), np.nan)
        columns = [_cells(run.metrics.get(name, missing)) for name in names]
        rows = zip(run.steps.tolist(), *columns, strict=True)
        writer.writerows((run.config, run.seed, *row) for row in rows)
    return text.getvalue()


def _cells(curve: Shaped[np.ndarray, " point"]) -> list[str]:
    return np.where(np.isnan(curve), "", curve.astype(str)).tolist()


def read_metrics(path: Path) -> dict[tuple[int, int], dict[str, np.ndarray]]:
    content = read_bytes(path)
    dtypes = {"step": np.int64, "episodes": np.int32}
    try:
        header, *rows = filter(any, csv.reader(io.StringIO(content.decode("utf-8-sig"))))
        needed = ["config", "seed", "step", *_FIRST_METRICS]
        if header[: len(needed)] != needed:
            raise ValueError(f"its header must begin with {','.join(needed)}")
        by_run = defaultdict(list)
        for row in rows:
            if len(row) != len(header):
                raise ValueError(f"a row has {len(row)} fields, and the header {len(header)}")
            by_run[int(row[0]), int(row[1])].append([float(cell or "nan") for cell in row[2:]])
    except (ValueError, csv.Error) as error:
        raise damaged(path, error) from None
    return {
        run: {
            name: column.astype(dtypes.get(name, np.float32))
            for name, column in zip(header[2:], np.array(table).T, strict=True)
        }
        for run, table in by_run.items()
    }
