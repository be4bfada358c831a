"""IPPO in Linen, and what holds eqxrl against it."""
