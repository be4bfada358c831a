"""`eqxrl.train`. It reads the files of a `start_from`, and the pure driver does the rest."""

from jaxtyping import ArrayLike, Int, PRNGKeyArray, PyTree

from eqxrl.agent import AbstractAgent
from eqxrl.experiments.sources import StartLike, sources_of
from eqxrl.training.train import TrainResult, check_agent, train_from
from eqxrl.training.warm_start import Places


def train(
    agent: AbstractAgent,
    key: PRNGKeyArray,
    *,
    state: PyTree = None,
    log_points: int = 200,
    start_from: StartLike | None = None,
    piece: Int[ArrayLike, ""] | int | None = None,
    pieces: int | None = None,
) -> TrainResult:
    """Train `agent` from `key`. Pure: use it under `jax.jit`, and `jax.vmap` keys or floats.

    Args:
        agent: The algorithm, its env and its settings.
        key: The source of all randomness. Give every piece of a run the same.
        state: An earlier result, or its state, to go on from. Schedules, and replay, start anew
            unless this is a `piece`. On another env than its own, episodes start anew too.
        log_points: The most points on each curve.
        start_from: A policy, a result, a policy file or a run folder, whose networks and
            statistics a new run begins with. Of a folder's runs it takes the best.
        piece: Train only this piece of the run, counted from 0. It may be traced, as in a `scan`.
        pieces: How many pieces the run is cut into.

    Raises:
        InputError: Most of the env's steps were invalid. Under a transformation nothing can be
            raised, so the policy's weights are NaN instead.
    """
    check_agent(agent)
    taken = None
    if start_from is not None:
        places = Places(agent)
        [source] = sources_of(start_from, agent, places, seeds=None)
        taken = places.take(source)
    return train_from(agent, key, state, taken, log_points, piece, pieces)
