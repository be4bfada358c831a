"""What the user typed to start this program, for examples and advice that can be pasted."""

import shlex
import sys
from pathlib import Path


def program() -> str:
    script = Path(sys.argv[0])
    is_script = script.suffix == ".py" and script.name != "__main__.py"
    return f"python {shlex.quote(str(script))}" if is_script else "eqxrl"
