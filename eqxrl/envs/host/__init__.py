"""Envs that are not written in JAX. They live on the host, and the compiled loop calls out."""
