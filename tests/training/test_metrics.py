"""Curves stay exact however long a run is."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqxrl
from eqxrl import blocks
from eqxrl.training.metrics import Curves


def test_counts_pass_32_bits():
    def report(value):
        ended = jnp.ones(1000, bool)
        return eqxrl.Report(blocks.Episodes(ended, ended * value, ended * 1), {})

    shapes = jax.eval_shape(report, 1.0)
    assert Curves.empty(2_000_000, 1, shapes).wraps is None
    curves = Curves.empty(3_000_000, 1, shapes)
    columns = curves.columns()
    columns["episode_return"] = {"means": np.float32([2]), "counts": np.int64([3 * 2**31 - 400])}
    curves = jax.device_put(curves.with_columns(columns)).add(jnp.int32(0), report(2.0**21))

    on_host, expected = jax.device_get(curves).metrics(), 3 * 2**31 + 600
    assert on_host["episodes"] == curves.columns()["episode_return"]["counts"] == expected
    assert curves.metrics()["episodes"] == pytest.approx(expected, rel=1e-6)
    assert on_host["episode_return"] == pytest.approx(2 + 1000 * (2**21 - 2) / expected)
