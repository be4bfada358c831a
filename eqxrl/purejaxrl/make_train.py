"""`make_train(config)(rng)`, with PureJaxRL's layout of metrics."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray, PyTree, Shaped

from eqxrl.agent import Report
from eqxrl.agents.dqn import DQN
from eqxrl.agents.ppo import PPO
from eqxrl.blocks import Episodes, close_envs
from eqxrl.envs.host.callbacks import raising_env_errors
from eqxrl.envs.params import ENV_PARAMS, split_env_params
from eqxrl.envs.registry import make_env
from eqxrl.errors import InputError, match_name
from eqxrl.policy import Policy
from eqxrl.purejaxrl import purejaxql
from eqxrl.purejaxrl.keys import translate, with_implied
from eqxrl.results import INVALID
from eqxrl.settings import settings_of, without_repeats
from eqxrl.training import loop
from eqxrl.training.train import check_invalid_steps, check_key, is_mostly_invalid, nan_weights_if

Metrics = dict[str, Shaped[Array, "..."]]

# The keys that are no agent's settings. Their scripts read the seeds outside `make_train`.
_OTHER_KEYS = ("env", "env_params", "seed", "seeds")


class RunnerState(NamedTuple):
    policy: Policy
    state: PyTree


def make_train(config: Mapping[str, Any]) -> Callable[[PRNGKeyArray], dict[str, Any]]:
    """A drop-in for the `make_train` of PureJaxRL's PPO and DQN scripts.

    ```python
    train = eqxrl.make_train({"ENV_NAME": "CartPole-v1", "TOTAL_TIMESTEPS": 5e5})
    out = jax.jit(train)(jax.random.PRNGKey(0))
    returns = out["metrics"]["returned_episode_returns"]  # [iteration, NUM_STEPS, NUM_ENVS]
    ```

    Args:
        config: PureJaxRL's upper-case keys, and any of eqxrl's settings. A key that only DQN has,
            such as `BUFFER_SIZE`, selects DQN. As in PureJaxRL, time limits are terminal by
            default. The config is not modified.

    Returns:
        A pure function from a key to `{"runner_state": (policy, state), "metrics": ...}`. The
        metrics hold every step, so unlike those of `train` they grow with the run. They also
        count `invalid_steps`, where the env gave NaN or infinity. If most steps are invalid, the
        call raises `InputError`; under `jit` or `vmap`, its returns and weights are NaN instead.
    """
    agent = agent_from_config(config)

    def train(rng: PRNGKeyArray) -> dict[str, Any]:
        check_key(rng)
        with raising_env_errors():
            outs = _train(agent, rng)
            check_invalid_steps(agent, outs["metrics"][INVALID])
        return outs

    return train


def agent_from_config(config: Mapping[str, Any]) -> PPO | DQN:
    """The agent that `make_train` trains."""
    if not isinstance(config, Mapping):
        raise InputError(f"config must be a dict of settings, not a {type(config).__name__}.")
    if keys := [key for key in config if str(key).lower() in (*purejaxql.DISTINCTIVE_KEYS, "alg")]:
        raise InputError(
            f"{keys[0]} is a key of purejaxql, and make_train trains only PPO and DQN. Use "
            "eqxrl.PQN, or the command `eqxrl pqn config=FILE`."
        )
    pairs = []
    for key, value in config.items():
        if str(key).lower() == "env_params" and isinstance(value, Mapping):
            pairs += [(f"{ENV_PARAMS}{name}", each) for name, each in value.items()]
        else:
            pairs.append((str(key), value))
    either = [*settings_of(PPO), *settings_of(DQN), *_OTHER_KEYS]
    translated = without_repeats(translate(pairs, either))
    params, given = split_env_params(with_implied(translated, pairs, either))
    only_dqn = settings_of(DQN).keys() - settings_of(PPO).keys()
    agent_class = DQN if only_dqn & {key.lower() for key in given} else PPO
    known = [*settings_of(agent_class), *_OTHER_KEYS]
    values = without_repeats([(match_name("setting", key, known), given[key]) for key in given])
    if "env" not in values:
        raise InputError("The config names no env. Add one, as in 'ENV_NAME': 'CartPole-v1'.")
    env = make_env(values["env"], **(values.get("env_params") or {}), **params)
    settings = {name: value for name, value in values.items() if name not in _OTHER_KEYS}
    return agent_class(env, **{"bootstrap_truncation": False, **settings})


@jax.jit
def _train(agent: PPO | DQN, rng: PRNGKeyArray) -> dict[str, Any]:
    keys = loop.Keys.of(rng)

    def iterate(carry: Any, iteration: Int[Array, ""]) -> Any:
        state, latest = carry
        state, report = loop.step(agent, state, iteration, keys.train)
        latest, held = jax.lax.scan(_hold_latest, latest, report.episodes)
        if isinstance(agent, DQN):
            return (state, latest), _dqn_metrics(agent, iteration, report, held)
        return (state, latest), _ppo_metrics(agent, iteration, held)

    no, zeros = jnp.zeros(agent.num_envs, bool), jnp.zeros(agent.num_envs, jnp.int32)
    none_yet = Episodes(no, zeros.astype(jnp.float32), zeros, invalid=no)
    start = (loop.initial_state(agent, keys.init), none_yet)
    (state, _), metrics = jax.lax.scan(iterate, start, jnp.arange(agent.iterations, dtype="int32"))
    if isinstance(agent, DQN):
        metrics = {name: values.ravel() for name, values in metrics.items()}
        metrics["updates"] = jnp.cumsum(metrics["updates"])
    # Scripts call this under `jit` and read only the returns, so those must show a failure too.
    has_failed = is_mostly_invalid(agent, metrics[INVALID])
    returns = "returns" if isinstance(agent, DQN) else "returned_episode_returns"
    metrics[returns] = jnp.where(has_failed, jnp.nan, metrics[returns])
    policy = nan_weights_if(has_failed, loop.policy_of(agent, state))
    return {"runner_state": RunnerState(policy, close_envs(state)), "metrics": metrics}


def _hold_latest(latest: Episodes, step: Episodes) -> tuple[Episodes, Episodes]:
    """Each env's last finished episode."""
    returns = jnp.where(step.ended, step.returns, latest.returns)
    lengths = jnp.where(step.ended, step.lengths, latest.lengths)
    latest = Episodes(step.ended, returns, lengths, invalid=step.invalid)
    return latest, latest


def _ppo_metrics(agent: PPO, iteration: Int[Array, ""], held: Episodes) -> Metrics:
    timestep = iteration * agent.num_steps + jnp.arange(1, agent.num_steps + 1)
    return {
        "returned_episode_returns": held.returns,
        "returned_episode_lengths": held.lengths,
        "returned_episode": held.ended,
        "timestep": jnp.broadcast_to(timestep[:, None], held.ended.shape),
        INVALID: held.invalid,
    }


def _dqn_metrics(agent: DQN, iteration: Int[Array, ""], report: Report, held: Episodes) -> Metrics:
    clock = agent.clock(iteration)
    rounds = clock.events(agent.training_interval, after=agent.learning_starts)
    updates = rounds * agent.updates_per_step
    vector_step = iteration * clock.num_steps + jnp.arange(1, clock.num_steps + 1)
    return {
        "timesteps": vector_step * agent.num_envs,
        "updates": updates,
        "loss": jnp.where(updates > 0, report.metrics["loss"], 0.0),
        "returns": held.returns.mean(axis=1),
        INVALID: held.invalid.sum(axis=1, dtype=jnp.int32),
    }
