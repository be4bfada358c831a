"""Time an update of the Nature network, inside a compiled loop and outside it."""

import functools
import time
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array

import eqxrl
from algorithms.rounds import alternate, median_interval, show_ratio
from eqxrl import nn

_UPDATES = 2


class _PlainConv(eqx.Module):
    """The same layer, with the gradients that JAX gives a convolution."""

    layer: nn.Conv

    def __call__(self, image: Array) -> Array:
        strides, layouts = [self.layer.stride] * 2, ("NHWC", "HWIO", "NHWC")
        maps = jax.lax.conv_general_dilated(
            image[None], self.layer.weight, strides, "VALID", dimension_numbers=layouts
        )
        return maps[0] + self.layer.bias


def _update(network: Any, screens: Array) -> Any:
    grads = jax.grad(lambda network: (jax.vmap(network)(screens) ** 2).mean())(network)
    return jax.tree.map(lambda weight, grad: weight - 1e-4 * grad, network, grads)


def _outside(network: Any, batches: Array) -> Any:
    for screens in batches:
        network = jax.jit(_update)(network, screens)
    return network


@jax.jit
def _inside(network: Any, batches: Array) -> Any:
    return jax.lax.scan(lambda *inputs: (_update(*inputs), None), network, batches)[0]


def _milliseconds(train: Callable[..., Any], *inputs: Any) -> float:
    began = time.perf_counter()
    jax.block_until_ready(train(*inputs))
    return 1000 * (time.perf_counter() - began) / _UPDATES


def rows(batch_size: int, rounds: int) -> list[list[str]]:
    key, space = jax.random.key(0), eqxrl.Box(0, 255, (4, 84, 84), np.uint8)
    ours = nn.QNetwork(space, eqxrl.Discrete(4), key=key, torso="nature", hidden_sizes=[512])
    plain = jax.tree.map(
        lambda node: _PlainConv(node) if isinstance(node, nn.Conv) else node,
        ours,
        is_leaf=lambda node: isinstance(node, nn.Conv),
    )
    batches = jax.random.bits(key, (_UPDATES, batch_size, *space.shape), np.uint8)
    forms = {
        "JAX's, outside a loop": (_outside, plain),
        "JAX's, inside": (_inside, plain),
        "`nn.Conv`, outside": (_outside, ours),
        "`nn.Conv`, inside": (_inside, ours),
    }
    sides = {name: functools.partial(_milliseconds, *form, batches) for name, form in forms.items()}
    alternate(sides, 1)  # compiles
    times = alternate(sides, rounds)
    baseline, table = next(iter(times.values())), []
    for name, each in times.items():
        speed = show_ratio(median_interval(baseline / each))
        table.append([str(batch_size), str(rounds), name, f"{np.median(each):.1f}", speed])
    return table
