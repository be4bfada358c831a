"""A run folder's `metrics.csv`."""

import csv
import io
from collections import defaultdict
from pathlib import Path

import numpy as np

from eqxrl.results import Runs
from eqxrl.storage.files import damaged, read_bytes

_FIRST_METRICS = ["episodes", "episode_return", "episode_length"]


def metrics_csv(runs: Runs) -> str:
    others = {name for run in runs for name in run.metrics} - set(_FIRST_METRICS)
    text = io.StringIO()
    columns = ["config", "seed", "step", *_FIRST_METRICS, *sorted(others)]
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    for run in runs:
        for point, step in enumerate(run.steps):
            values = {name: curve[point] for name, curve in run.metrics.items()}
            known = {name: str(value) for name, value in values.items() if not np.isnan(value)}
            writer.writerow({"config": run.config, "seed": run.seed, "step": step, **known})
    return text.getvalue()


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
