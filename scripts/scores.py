"""Write the results page: `python scripts/scores.py`. See `--help`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))  # `algorithms` is not installed

from algorithms.scores.main import main

if __name__ == "__main__":
    main()
