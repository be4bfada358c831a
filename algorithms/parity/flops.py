"""The arithmetic that a case needs, and how fast these cores can do arithmetic at best."""

import time
from typing import Any

import jax
import jax.numpy as jnp

from algorithms.dqn import linen as dqn
from algorithms.parity.cases import Case
from algorithms.parity.linen_curves import linen_train
from algorithms.ppo import linen as ppo

_SIZE = 1536  # of a square product that keeps every core busy


def flops_per_step(case: Case) -> float:
    """The FLOPs of the dense layers' products per env step, from the reference's layer sizes.

    It is the least that the algorithm needs, so a side gets no credit for work that it repeats.
    """
    result: Any = jax.eval_shape(linen_train(case), jax.random.key(0))
    layers = result["runner_state"][0].params["params"]
    products = {name: 2 * x["kernel"].size for name, x in layers.items() if isinstance(x, dict)}
    forward = sum(products.values())
    # Gradients by the weights and by the inputs, except by a first layer's: the observation.
    backward = 2 * forward - sum(n for name, n in products.items() if name.endswith("_0"))
    if case.agent == "ppo":
        return forward + (ppo.DEFAULTS | case.config)["UPDATE_EPOCHS"] * (forward + backward)
    config = dqn.DEFAULTS | case.config
    learning = 1 - config["LEARNING_STARTS"] / config["TOTAL_TIMESTEPS"]
    samples = learning * config["BUFFER_BATCH_SIZE"] / config["TRAINING_INTERVAL"]
    return forward + samples * (2 * forward + backward)  # the target network's pass is the second


def product_flops_per_second() -> float:
    """The rate of one large float32 matrix product. The best of many stands for the peak."""
    matrix = jnp.ones((_SIZE, _SIZE), jnp.float32).block_until_ready()
    began = time.perf_counter()
    (matrix @ matrix).block_until_ready()
    return 2 * _SIZE**3 / (time.perf_counter() - began)
