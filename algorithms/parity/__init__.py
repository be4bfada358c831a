"""The parity suite: eqxrl against Flax/Linen, in arithmetic, returns and throughput."""

import os

# A process that took most of a GPU's memory would starve the timed ones. This is set here because
# importing an env may start JAX, after which it is too late.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
