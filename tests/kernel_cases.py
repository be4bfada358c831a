"""Steps that a single kernel can hold, and steps that it cannot.

Run as a module, this checks them all under the compiler's own flags, which the suite changes.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from eqxrl.blocks.one_kernel import scan_envs

ENVS, STEPS = 4, 3
TABLE = np.linspace(-1, 1, 4000, dtype=np.float32)
WIDE = np.full((8, 4096), 0.01, np.float32)


def every_plain_operation(x, key):
    whole = (x * 5).astype(jnp.int32)
    bits = lax.bitcast_convert_type(jnp.round(x), jnp.uint32)
    half = jnp.tanh(x) / 2
    keys = jax.random.split(jax.random.fold_in(key, 1))
    same_key = jax.random.wrap_key_data(jax.random.key_data(keys[1]))
    parts = [
        *[f(x) for f in (jnp.ceil, jnp.floor, jnp.sign, jnp.square, jnp.cos, jnp.sin, jnp.exp)],
        *[f(half) for f in (lax.erf, lax.erf_inv, lax.erfc, jnp.expm1, jnp.log1p, lax.logistic)],
        *[f(abs(x) + 1) for f in (jnp.log, lax.rsqrt, jnp.sqrt, jnp.flip, jnp.copy)],
        *[f(abs(x) + 1, half + 1) for f in (lax.atan2, lax.pow, lax.rem, lax.max, lax.min)],
        *[f(x, half) for f in (lax.eq, lax.ne, lax.ge, lax.gt, lax.le, lax.lt)],
        *[f(x) for f in (jnp.argmax, jnp.argmin, jnp.max, jnp.min, jnp.sum)],
        *[f(x > 0) for f in (jnp.all, jnp.any, jnp.logical_not)],
        ((bits >> 23 & 7 | 1) ^ 2) << 1,
        lax.clamp(-0.5, -(x**3), 0.5) * jnp.isfinite(x),
        jnp.where(x > 0, x, half) + jnp.arange(8),
        x[whole % 8],
        lax.dynamic_update_slice(x, lax.dynamic_slice(x, (2,), (2,)), (1,)),
        jnp.pad(x[1:], (0, 1)),
        jnp.concatenate(jnp.split(x, 2)[::-1]),
        jnp.stack(jnp.unstack(x.reshape(2, 4).T)).ravel(),
        jnp.squeeze(lax.optimization_barrier(x[None])),
        lax.stop_gradient(x) * 0,
        jax.random.normal(keys[0], (8,)) + jax.random.randint(same_key, (), 0, 5),
        lax.cond(x[0] > 0, jnp.sin, jnp.cos, x),
        lax.while_loop(lambda n: n < whole[0], lambda n: n + 1, 0),
        jax.nn.relu(x),
    ]
    return sum(parts)


def through_constant(width):
    matrix = np.sin(np.arange(width**2, dtype=np.float32)).reshape(width, width) / width
    return lambda x, weight, key: (matrix @ (jnp.repeat(x, width // 8) @ matrix))[:8] + x


# Each is `change(x, weight, key)` for one env.
PLAIN_STEPS = {
    "every plain operation": lambda x, weight, key: every_plain_operation(x, key),
    "layers": lambda x, weight, key: weight @ jnp.tanh(x @ weight),
    "one weight twice": lambda x, weight, key: (x @ weight + jnp.cos(x) @ weight)[:8],
    "a product of vectors": lambda x, weight, key: x + x @ x,
    "a large constant": through_constant(720),
    "a table": lambda x, weight, key: jnp.asarray(TABLE)[x.argmax() * 500] + x,
    "a sum just short of large": lambda x, weight, key: x + jnp.sin(x[0] * TABLE).mean(),
    "a weight that folds away": lambda x, weight, key: jnp.where(False, weight[0, :8], x),
}
OTHER_STEPS = {
    "a matrix product": lambda x, weight, key: (jnp.outer(x, x) @ weight).mean(1),
    "a larger constant": through_constant(728),
    "a long product of vectors": lambda x, weight, key: x + (x @ WIDE) @ WIDE[0],
    "a sort": lambda x, weight, key: jnp.sort(x),
    "the largest few": lambda x, weight, key: lax.top_k(x, 8)[0],
    "a large sum": lambda x, weight, key: x + jnp.sin(x @ weight * TABLE[:200, None]).mean(),
    "a scatter": lambda x, weight, key: x.at[jnp.array([1, 1, 4])].add(x[:3]),
    "a convolution": lambda x, weight, key: jnp.convolve(x, weight[0, :3], "same"),
    "a solver": lambda x, weight, key: jnp.linalg.solve(jnp.eye(8) + weight[:, :8] / 9, x),
    "a transform": lambda x, weight, key: jnp.fft.fft(x).real,
    "halves": lambda x, weight, key: (x.astype("float16") @ weight.astype("float16"))[:8] + x,
    "a product in a branch": lambda x, weight, key: lax.cond(
        x[0] > 0, lambda: (weight @ weight.T).mean(0), lambda: x
    ),
    "a callback": lambda x, weight, key: (
        x + jax.pure_callback(np.cos, TABLE[:8], TABLE[:8], vmap_method="expand_dims")
    ),
}


def rollouts(change):
    """Two functions of the weight and the starts: through `scan_envs`, and in plain JAX."""
    keys = jax.random.split(jax.random.key(0), (STEPS, ENVS))

    def step_with(weight):
        def step(over_envs, xs, keys):
            xs = jnp.sin(over_envs(lambda x, key: change(x, weight, key))(xs, keys))
            return xs, xs.sum()

        return step

    def ours(weight, starts):
        return scan_envs(step_with(weight), starts, keys, ENVS, weight)

    def plain(weight, starts):
        return lax.scan(lambda *row: step_with(weight)(jax.vmap, *row), starts, keys)

    return ours, plain


def arguments(*seeds):
    generator = np.random.default_rng(0)
    weight = generator.normal(0, 0.2, (*seeds, 8, 32))
    return weight.astype("float32"), generator.normal(size=(*seeds, ENVS, 8)).astype("float32")


def check(ours, plain, *arguments, one_kernel):
    lowered = jax.jit(ours).lower(*arguments)
    assert ("xla_cpu_small_call" in lowered.as_text()) == one_kernel
    found, expected = lowered.compile()(*arguments), jax.jit(plain)(*arguments)
    for one, other in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(one, other, rtol=2e-3, atol=2e-3)


if __name__ == "__main__":
    for name, change in (PLAIN_STEPS | OTHER_STEPS).items():
        print(name, flush=True)
        check(*rollouts(change), *arguments(), one_kernel=name in PLAIN_STEPS)
