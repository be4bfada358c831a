"""Where the time goes: Equinox against Linen, and eqxrl against other libraries."""

import os

# Before anything starts JAX: the sides of a race share one GPU.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
