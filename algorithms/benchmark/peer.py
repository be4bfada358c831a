"""One library's training, to be raced. Its arguments are PEER AGENT SEEDS STEPS."""
# pyright: reportMissingImports=false

import importlib.metadata
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

from algorithms.benchmark.serving import serve

# Rejax's PQN and TD3 have no other size.
HIDDEN_SIZES = (64, 64)
ENVS = {"ppo": "CartPole-v1", "pqn": "CartPole-v1", "sac": "Pendulum-v1", "td3": "Pendulum-v1"}
ENVS |= {"iqn": "CartPole-v1", "discrete-sac": "CartPole-v1"}
SHARED: dict[str, dict[str, Any]] = {
    "ppo": {"num_envs": 4, "num_steps": 128, "num_minibatches": 4, "max_grad_norm": 0.5},
    "pqn": {"num_envs": 32, "num_steps": 64, "num_minibatches": 16, "max_grad_norm": 10.0},
    "sac": {"num_envs": 1, "buffer_size": 100_000, "batch_size": 256},
    "td3": {"num_envs": 1, "buffer_size": 100_000, "batch_size": 100, "policy_delay": 2},
    "iqn": {"num_envs": 10, "buffer_size": 10_000, "batch_size": 32},
    "discrete-sac": {"num_envs": 10, "buffer_size": 100_000, "batch_size": 256},
}
WITH_REPLAY = tuple(agent for agent, settings in SHARED.items() if "buffer_size" in settings)


def _class_name(agent: str) -> str:
    return agent.removeprefix("discrete-").upper()


def eqxrl(agent: str, steps: int) -> Callable[[Any], Any]:
    import eqxrl

    own = {
        "pqn": {"optimizer": optax.adam},
        # Rejax's has a third hidden layer, and chooses the next action by its online network.
        "iqn": {"hidden_sizes": (*HIDDEN_SIZES, 64), "activation": "silu", "double": True},
    }
    settings = {"hidden_sizes": HIDDEN_SIZES, "lr": 2.5e-4, "anneal_lr": False}
    settings |= own.get(agent, {})
    if agent in WITH_REPLAY:  # one update in each vector step
        settings |= {"learning_starts": 0, "training_interval": SHARED[agent]["num_envs"]}
    built = getattr(eqxrl, _class_name(agent))(
        ENVS[agent], total_timesteps=steps, **settings, **SHARED[agent]
    )
    return lambda key: eqxrl.train(built, key)


def rejax(agent: str, steps: int) -> Callable[[Any], Any]:
    import rejax

    replay = {"num_epochs": 1, "fill_buffer": 0, "polyak": 0.995}
    own = {
        "ppo": {"num_epochs": 4, "agent_kwargs": {"activation": "tanh"}},
        "pqn": {"num_epochs": 4, "td_lambda": 0.95},
        "sac": replay,
        "discrete-sac": replay,
        "iqn": {"num_epochs": 1, "fill_buffer": 0, "target_update_freq": 500}
        | {"num_tau_samples": 32, "num_tau_prime_samples": 32},
        "td3": replay | {f"{x}_kwargs": {"activation": "relu"} for x in ("actor", "critic")},
    }
    algorithm = getattr(rejax, _class_name(agent)).create(
        env=ENVS[agent],
        total_timesteps=steps,
        learning_rate=2.5e-4,
        # One block and no evaluation, so that it takes the same steps as the others.
        eval_freq=steps,
        skip_initial_evaluation=True,
        **own[agent],
        **SHARED[agent],
    )
    return lambda key: algorithm.replace(eval_callback=lambda *_: ()).train(key)[0]


def rejax_with_replacement(agent: str, steps: int) -> Callable[[Any], Any]:
    """Rejax with eqxrl's way of sampling. Its own ranks every slot of the buffer at each draw."""
    from rejax.buffers import ReplayBuffer

    def sample(buffer: Any, num: int, rng: Any) -> Any:
        rows = jax.random.randint(rng, (num,), 0, buffer.num_entries)
        return jax.tree.map(lambda column: column[rows], buffer.data)

    ReplayBuffer.sample = sample
    return rejax(agent, steps)


def jaxnasium(agent: str, steps: int) -> Callable[[Any], Any]:
    from jaxnasium import make
    from jaxnasium.algorithms import PPO
    from jaxnasium.algorithms.architectures import MLP

    tower = {"body": MLP.with_params(hidden_sizes=HIDDEN_SIZES, activation=jax.nn.tanh)}
    algorithm = PPO(
        total_timesteps=steps,
        num_epochs=4,
        ent_coef_start=0.01,
        vf_coef=0.5,
        normalize_observations=False,
        normalize_rewards=False,
        warmup_steps=0,
        log_function=None,
        actor_kwargs=tower,
        critic_kwargs=tower,
        **SHARED[agent],
    )
    env = make(ENVS[agent])
    return lambda key: algorithm.train(key, env)


class Peer(NamedTuple):
    library: str
    build: Callable[[str, int], Callable[[Any], Any]]
    agents: tuple[str, ...] = tuple(ENVS)
    remark: str = ""


PEERS = {
    "eqxrl": Peer("eqxrl", eqxrl),
    "rejax": Peer("rejax", rejax),
    "rejax-with-replacement": Peer(
        "rejax", rejax_with_replacement, WITH_REPLAY, ", sampling with replacement"
    ),
    "jaxnasium": Peer("jaxnasium", jaxnasium, ("ppo",)),
}


def main(name: str, agent: str, seeds: int, steps: int) -> None:
    library, build, _, remark = PEERS[name]
    train = build(agent, steps)

    def arrays(key: Any) -> list[Any]:
        return [leaf for leaf in jax.tree.leaves(train(key)) if isinstance(leaf, jax.Array)]

    keys = jax.random.split(jax.random.key(0), seeds) if seeds > 1 else jax.random.key(0)
    program = jax.jit(jax.vmap(arrays) if seeds > 1 else arrays)
    label = f"{library} {importlib.metadata.version(library)}, jax {jax.__version__}{remark}"
    serve(label, lambda: program(keys))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
