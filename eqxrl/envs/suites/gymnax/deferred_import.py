"""Put off a slow import that a dependency makes but rarely needs."""

import contextlib
import importlib
import sys
import types
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def deferred(name: str) -> Iterator[None]:
    """Within this block, `import name` gives a stand-in that imports the module on first use."""
    if name in sys.modules:
        yield
        return

    def withdraw() -> None:
        if sys.modules.get(name) is stand_in:
            del sys.modules[name]

    def forward(attribute: str) -> Any:
        if attribute.startswith("__"):  # the import system's own probes
            raise AttributeError(attribute)
        withdraw()
        return getattr(importlib.import_module(name), attribute)

    stand_in = sys.modules[name] = types.ModuleType(name)
    vars(stand_in)["__getattr__"] = forward
    try:
        yield
    finally:
        withdraw()
