import re

import nbclient
import nbformat
import pytest

from tests.helpers import ROOT

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
TWO_CALLS_A_ROUND = "overhead.MODES = {x: (2, seeds) for x, (_, seeds) in overhead.MODES.items()}"
SMALLER = {
    r"(?i)(total_timesteps(: int)?\W+)[\d_]+": r"\g<1>2048",
    r"\b(trials|runs|max_steps)=\d+": r"\1=2",
    r"30, 8, 4, 0.3": "2, 16, 1, 0.3",
    r"seeds=8": "seeds=5",
    r"for _ in range\(5\)": "for _ in range(1)",
    r"(?m)^modes = ": f"{TWO_CALLS_A_ROUND}\nmodes = ",
}


def pictures(notebook):
    outputs = [x for cell in notebook.cells for x in cell.get("outputs", [])]
    return sum(any(kind.startswith("image/") for kind in x.get("data", {})) for x in outputs)


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_is_stored_with_its_plots(path):
    notebook = nbformat.read(path, as_version=4)
    stored = pictures(notebook)
    for cell in notebook.cells:
        for pattern, smaller in SMALLER.items():
            cell.source = re.sub(pattern, smaller, cell.source)
    nbclient.execute(notebook, cwd=path.parent)
    assert pictures(notebook) == stored > 0
