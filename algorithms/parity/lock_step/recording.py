"""Train with the real `eqxrl.train`, and record what it draws at its public names."""

import contextlib
import dataclasses
import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray, PyTree, UInt32

import eqxrl
from algorithms.parity.lock_step.cases import SEEDS, Case
from algorithms.parity.lock_step.compiling import quick_jit
from algorithms.parity.lock_step.witness import Witness, keys_in
from algorithms.parity.weights import linen_params
from eqxrl import blocks
from eqxrl.purejaxrl.make_train import agent_from_config

# By name: the function that draws, and the part of its result to keep.
_TAPS: dict[str, tuple[Any, str, Callable[[Any], Any]]] = {
    "shuffles": (blocks, "minibatch_indices", lambda indices: indices),
    "action noise": (blocks, "draw_action_noise", lambda noise: noise),
    "exploration": (blocks, "draw_exploration", lambda noise: noise),
    "replay indices": (blocks.Replay, "draw_ahead", lambda indices: indices),
    "env randomness": (blocks.EnvBatch, "draw_randomness", lambda _: None),
}


class Record(NamedTuple):
    """The runs of all seeds. Every array has them as its first axis."""

    initial_params: PyTree[np.ndarray]
    result: eqxrl.TrainResult
    drawn: dict[str, np.ndarray]
    """What the agent drew, by name, with the iterations as the second axis."""
    draw_keys: UInt32[np.ndarray, "seed draw 2"]
    """The keys that it drew from."""
    step_keys: UInt32[np.ndarray, "seed iteration step env 2"]
    start_keys: UInt32[np.ndarray, "seed time_and_last env 2"]
    """What began the episode that each env is in, before each step and after the last."""
    ended: Bool[np.ndarray, "seed time env"]
    terminated: Bool[np.ndarray, "seed time env"]


def lower_recorded(case: Case, recorder: "_Recorder | None" = None) -> jax.stages.Lowered:
    """The program that trains every seed, and tells `recorder` what it draws."""
    agent, recorder = agent_from_config(case.config), recorder or _Recorder()

    def train(seed: Int[Array, ""]) -> eqxrl.TrainResult:
        watched = dataclasses.replace(agent, env=Witness(agent.env, seed, recorder))
        return eqxrl.train(watched, jax.random.key(seed))

    train_all = jax.vmap(train) if case.vmap else functools.partial(jax.lax.map, train)
    with recorder.listening(type(agent)):
        return quick_jit(train_all).lower(jnp.arange(SEEDS))


def record(case: Case) -> Record:
    recorder = _Recorder()
    result = jax.device_get(lower_recorded(case, recorder).compile()(jnp.arange(SEEDS)))
    jax.effects_barrier()

    def by_time(x: np.ndarray) -> np.ndarray:
        return x.reshape(SEEDS, -1, *x.shape[3:])

    heard = {name: recorder.stacked(name) for name in recorder.heard}
    params, episodes = heard.pop("initial params"), heard.pop("episodes")
    start_keys = by_time(keys_in(episodes.info, "start_key"))
    last_start_keys = result.state.collector.envs.state["start_key"]
    return Record(
        initial_params=jax.tree.map(lambda x: x[:, 0], params),
        result=result,
        drawn={name: kept for name, (_, kept) in heard.items() if kept is not None},
        draw_keys=np.concatenate([keys for keys, _ in heard.values()], axis=1),
        step_keys=keys_in(episodes.info, "step_key"),
        start_keys=np.concatenate([start_keys, last_start_keys[:, None]], axis=1),
        ended=by_time(episodes.ended),
        terminated=by_time(episodes.info["terminated"]) > 0,
    )


class _Recorder:
    """Sends values to the host as the run computes them, labelled by seed and iteration."""

    def __init__(self) -> None:
        self.heard: dict[str, dict[tuple[int, int], PyTree]] = defaultdict(dict)
        self._label: tuple[Any, Any] = (None, None)  # of the call that is being traced

    @contextlib.contextmanager
    def listening(self, agent_class: Any) -> Iterator[None]:
        real_init, real_step = agent_class.init, agent_class.step

        def init(agent: Any, key: PRNGKeyArray) -> Any:
            self._label = (agent.env.seed, 0)
            state = real_init(agent, key)
            self._send("initial params", linen_params(agent.policy(state).network))
            return state

        def step(agent: Any, state: Any, iteration: Int[Array, ""], key: PRNGKeyArray) -> Any:
            self._label = (agent.env.seed, iteration)
            state, report = real_step(agent, state, iteration, key)
            self._send("episodes", report.episodes)
            return state, report

        with contextlib.ExitStack() as patches:
            patches.enter_context(mock.patch.multiple(agent_class, init=init, step=step))
            for name, (owner, attribute, keep) in _TAPS.items():
                tap = self._tap(name, getattr(owner, attribute), keep)
                patches.enter_context(mock.patch.object(owner, attribute, tap))
            yield

    def stacked(self, name: str) -> PyTree[np.ndarray]:
        """All that was heard under `name`, with axes for the seed and the iteration."""

        def stack(*leaves: np.ndarray) -> np.ndarray:
            return np.stack(leaves).reshape(SEEDS, -1, *leaves[0].shape)

        values = self.heard[name]
        return jax.tree.map(stack, *(values[label] for label in sorted(values)))

    def _tap(self, name: str, draw: Callable, keep: Callable[[Any], Any]) -> Callable:
        def tapped(*args: Any, **kwargs: Any) -> Any:
            key = inspect.signature(draw).bind(*args, **kwargs).arguments["key"]
            drawn = draw(*args, **kwargs)
            self._send(name, (jax.random.key_data(key), keep(drawn)))
            return drawn

        return tapped

    def _send(self, name: str, value: PyTree[Array]) -> None:
        def receive(seed: Array, iteration: Array, value: PyTree[Array]) -> None:
            self.heard[name][int(seed), int(iteration)] = jax.tree.map(np.array, value)

        jax.debug.callback(receive, *self._label, value)
