"""Envs that are not written in JAX. They live on the host, and the compiled loop calls out.

A step goes from `callbacks`, in the compiled program, to `server`, which finds the open envs, to
`autoreset`, which steps a suite's vector env and resets what has ended.
"""
