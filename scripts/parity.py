"""Hold eqxrl against Flax/Linen: `python scripts/parity.py`. See `--help`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))  # `algorithms` is not installed

if __name__ == "__main__":
    # Imported here, so that the timed child processes load only their own side.
    from algorithms.parity.main import main

    sys.exit(main())
