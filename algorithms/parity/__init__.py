"""The parity suite: eqxrl against Flax/Linen, in arithmetic, returns and throughput."""
