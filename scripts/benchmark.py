"""Time Equinox against Linen: `python scripts/benchmark.py`. See `--help`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))  # `algorithms` is not installed

from algorithms.benchmark.main import main

if __name__ == "__main__":
    main()
