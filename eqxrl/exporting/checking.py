"""Check that ONNX Runtime gives what the policy itself gives."""

import contextlib
import itertools
from collections.abc import Callable, Iterator

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from eqxrl.blocks.apply import initial_memory
from eqxrl.blocks.normalizers import RunningMoments
from eqxrl.envs.spaces import Discrete, MultiDiscrete, Space, is_mask, start_of
from eqxrl.exporting.interface import ExportError, Interface, narrow
from eqxrl.nn.base import is_default
from eqxrl.policy import Policy, trained_spaces

Arrays = list[np.ndarray]

_BATCH_SIZES = (1, 2, 29)
_ROWS = sum(_BATCH_SIZES)
_FEW_STEPS, _MANY_STEPS = 4, 256
_PERTURBATIONS, _RELATIVE_NOISE = (
    128,
    1e-5,
)  # so many that each of several tied actions has its turn


def check(model: bytes, interface: Interface) -> None:
    """Refuse a model that differs from the policy in made-up episodes."""
    run, act = _runner(model, interface), jax.jit(interface.act)
    memory = [np.stack([leaf] * _ROWS) for leaf in interface.first_memory]
    random, any_finite = np.random.default_rng(0), False
    parts = len(interface.action_names)
    for _ in range(_steps_to_play(interface.policy)):
        inputs = _observations(interface, random) + memory
        found, expected = run(inputs), jax.device_get(act(interface.policy, *inputs))
        others = (act(each, *inputs) for each in _perturbed(interface.policy))
        _compare(interface.output_names, found, expected, map(jax.device_get, others))
        any_finite |= all(np.isfinite(part).any() for part in expected[:parts])
        memory = [leaf.astype(narrow(leaf.dtype)) for leaf in expected[parts:]]
    if not any_finite:
        raise ExportError("it gives no finite action on sample observations")


def _steps_to_play(policy: Policy) -> int:
    """A memory of your own may count steps, and so go wrong only late, as when a buffer wraps."""
    is_own = not is_default(policy.network)
    return _MANY_STEPS if is_own and initial_memory(policy.network) is not None else _FEW_STEPS


def _runner(model: bytes, interface: Interface) -> Callable[[Arrays], Arrays]:
    """A function that runs the model on all rows, in batches of each size."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4  # what matters is raised
    with _in_the_runtime():
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    def run(inputs: Arrays) -> Arrays:
        batches = []
        for start, end in itertools.pairwise(np.cumsum([0, *_BATCH_SIZES])):
            rows = [leaf[start:end] for leaf in inputs]
            named = dict(zip(interface.input_names, rows, strict=True))
            with _in_the_runtime():
                batches.append(session.run(interface.output_names, named))
        return [np.concatenate(parts) for parts in zip(*batches, strict=True)]

    return run


@contextlib.contextmanager
def _in_the_runtime() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its errors share no other class
        raise ExportError("ONNX Runtime cannot run it", error) from error


def _compare(names: list[str], found: Arrays, expected: Arrays, others: Iterator[Arrays]) -> None:
    """Where the outputs are not those `expected`, they must be those of one of the `others`."""
    for name, ours, theirs in zip(names, expected, found, strict=True):
        if (theirs.shape, theirs.dtype) != (ours.shape, narrow(ours.dtype)):
            raise ExportError(
                f"ONNX Runtime gives `{name}` as {theirs.dtype}{list(theirs.shape)}, and the "
                f"policy as {ours.dtype}{list(ours.shape)}"
            )
    wrong = [np.ones(leaf.shape, bool) for leaf in found]
    for outputs in itertools.chain([expected], others):
        wrong = [x & ~_agree(*pair) for x, *pair in zip(wrong, found, outputs, strict=True)]
        if not any(map(np.any, wrong)):
            return
    name, where, theirs, ours = next(
        each for each in zip(names, wrong, found, expected, strict=True) if each[1].any()
    )
    raise ExportError(
        f"on a sample observation, ONNX Runtime gives {theirs[where][0]!s} in `{name}`, where the "
        f"policy gives {ours[where][0]!s}"
    )


def _agree(found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    if not jnp.issubdtype(expected.dtype, jnp.inexact):
        return found == expected
    finite = expected[np.isfinite(expected)]
    spread = np.ptp(finite) if finite.size else 0
    # A made-up observation may be one that the network is not defined for.
    return np.isclose(found, expected, rtol=1e-5, atol=1e-6 + 1e-4 * spread) | np.isnan(expected)


def _perturbed(policy: Policy) -> Iterator[Policy]:
    """The policy with its weights changed about as much as rounding changes a sum.

    Where two actions all but tie, some of these take the one, and some the other.
    """
    random = np.random.default_rng(0)

    def perturb(leaf: np.ndarray) -> np.ndarray:
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf
        return (leaf * random.uniform(1 - _RELATIVE_NOISE, 1 + _RELATIVE_NOISE, leaf.shape)).astype(
            leaf.dtype
        )

    network = jax.device_get(policy._network)
    for _ in range(_PERTURBATIONS):
        yield eqx.tree_at(lambda x: x._network, policy, jax.tree.map(perturb, network))


def _observations(interface: Interface, random: np.random.Generator) -> Arrays:
    policy = interface.policy
    moments = dict(zip(trained_spaces(policy), policy.normalizer.moments, strict=True))
    return [
        np.asarray(_samples(path, space, moments[path], random), narrow(space.dtype))
        for path, space in interface.spaces.items()
    ]


def _samples(
    path: str, space: Space, moments: RunningMoments | None, random: np.random.Generator
) -> np.ndarray:
    """Values like those of training, as far as the statistics or the space tell."""
    shape = (_ROWS, *space.shape)
    if is_mask(path) or space.dtype == bool:
        return random.integers(2, size=shape)
    if isinstance(space, Discrete | MultiDiscrete):
        sizes = space.n if isinstance(space, Discrete) else space.nvec
        return start_of(space) + random.integers(sizes, size=shape)

    low, high = np.asarray(space.low, float), np.asarray(space.high, float)
    is_integer = jnp.issubdtype(space.dtype, jnp.integer)
    if moments is not None:
        values = random.normal(moments.mean, np.sqrt(np.asarray(moments.variance)), shape)
    elif is_integer:  # an image, or else perhaps indices
        values = random.integers(256 if space.dtype == np.uint8 else 4, size=shape)
    else:  # large and small, since a network may saturate on the one and ignore the other
        sizes = np.geomspace(3, 0.03, _ROWS).reshape(-1, *[1] * len(space.shape))
        values = random.normal(np.clip(0, low, high), sizes, shape)
    if moments is None and space.is_bounded:
        values = random.uniform(low, high, shape)
    values = np.clip(values, low, high)
    if is_integer:
        return np.clip(values.round(), np.iinfo(space.dtype).min, np.iinfo(space.dtype).max)
    return values
