"""Python runs this at the start of every process of the suite, which has this folder on its path.

Imports and JAX's caches keep most of what they make. The collector would walk it again and again,
for a third of Python's time, and once more on exit.
"""

import atexit
import gc

gc.set_threshold(200_000, 100, 100)
atexit.register(gc.freeze)
