"""The commands of the results page, and the published scores shown beside them."""

from typing import NamedTuple


class Experiment(NamedTuple):
    """One command. Where it is a sweep, each config gets a row.

    Attributes:
        words: The command line, without `eqxrl`.
        published: The best-known figure, with its source.
        metric: Score by this metric over the last tenth of training, not by the greedy return.
        against_random: Also score a policy that picks legal actions at random.
    """

    words: str
    published: str = ""
    metric: str | None = None
    against_random: bool = False


_SPREAD = "env=jaxmarl/MPE_simple_spread_v3 seeds=5"
_MEMORY = "ppo env=MemoryChain-bsuite recipe=none seeds=5"
# Rainbow's recipe, as far as DQN has its settings. The lr is DQN's best of 5e-4, 1e-3, 2e-3 and
# 4e-3 on seed 100.
_PLAIN_DQN = (
    "dqn env=Breakout-MinAtar recipe=none seeds=3 total_timesteps=2e6 num_envs=32 buffer_size=1e5 "
    "batch_size=64 training_interval=32 target_update_interval=4000 lr=1e-3 lr_schedule=linear "
    "network=conv hidden_sizes=[128]"
)
_DROQ = (
    "sac env=Pendulum-v1 recipe=none seeds=5 total_timesteps=1e4 dropout=0.01 layer_norm=true "
    "updates_per_step=3 policy_delay=3 batch_size=64 learning_starts=500 tau=0.02 lr=3e-3 "
    "lr_schedule=linear gamma=0.98 hidden_sizes=[64,64]"
)
_RECURRENT_PQN = (
    "pqn env=MemoryChain-bsuite recipe=none seeds=5 memory={} total_timesteps=1e5 "
    "hidden_sizes=[32] num_steps=16 num_minibatches=4 lr=3e-3 reward_scale=1"
)

SECTIONS = {
    "Classic control": {
        "ppo-cartpole": Experiment("ppo env=CartPole-v1 seeds=8", "500 (Zoo, 100k)"),
        "dqn-cartpole": Experiment("dqn env=CartPole-v1 seeds=8", "500 (Zoo, 50k)"),
        "pqn-cartpole": Experiment("pqn env=CartPole-v1 seeds=8"),
        "ppo-acrobot": Experiment("ppo env=Acrobot-v1 seeds=8", "−73.5 (Zoo, 1M)"),
        "dqn-acrobot": Experiment("dqn env=Acrobot-v1 seeds=16", "−76.6 (Zoo, 100k)"),
        "ppo-mountaincar": Experiment("ppo env=MountainCar-v0 seeds=8", "−110.4 (Zoo, 1M)"),
        "dqn-mountaincar": Experiment("dqn env=MountainCar-v0 seeds=16", "−100.8 (Zoo, 120k)"),
        "ppo-pendulum": Experiment("ppo env=Pendulum-v1 seeds=8", "−172 (Zoo, 100k)"),
    },
    "Further agents": {
        "c51-cartpole": Experiment("c51 env=CartPole-v1 seeds=5", "481 (CleanRL, 500k)"),
        "qrdqn-cartpole": Experiment("qrdqn env=CartPole-v1 seeds=5", "500 (Zoo, 50k)"),
        "iqn-cartpole": Experiment("iqn env=CartPole-v1 seeds=5"),
        "rainbow-cartpole": Experiment("rainbow env=CartPole-v1 seeds=5"),
        "sac-cartpole": Experiment("sac env=CartPole-v1 seeds=5"),
        "qrdqn-acrobot": Experiment("qrdqn env=Acrobot-v1 seeds=5", "−69.1 (Zoo, 100k)"),
        "qrdqn-mountaincar": Experiment(
            "qrdqn env=MountainCar-v0 seeds=5 seed=5", "−106 (Zoo, 120k)"
        ),
        "tqc-pendulum": Experiment("tqc env=Pendulum-v1 seeds=5", "−151 (Zoo, 20k)"),
        "crossq-pendulum": Experiment("crossq env=Pendulum-v1 seeds=5"),
    },
    "MinAtar": {
        "ppo-breakout": Experiment(
            "ppo env=Breakout-MinAtar seeds=3", "28 (gymnax), ≈50 (Pgx, 20M)"
        ),
        "ppo-asterix": Experiment("ppo env=Asterix-MinAtar seeds=3", "15 (gymnax)"),
        "pqn-asterix": Experiment("pqn env=Asterix-MinAtar seeds=3", "≈71 (PQN)"),
        "ppo-spaceinvaders": Experiment(
            "ppo env=SpaceInvaders-MinAtar seeds=3", "131 (gymnax), ≈170 (PureJaxRL)"
        ),
        "ppo-freeway": Experiment("ppo env=Freeway-MinAtar seeds=3", "58 (gymnax)"),
        "pqn-freeway": Experiment("pqn env=Freeway-MinAtar seeds=3", "≈63 (Pgx, 20M)"),
        "rainbow-breakout": Experiment("rainbow env=Breakout-MinAtar seeds=3"),
        "dqn-breakout": Experiment(_PLAIN_DQN, "≈10 (MinAtar, 5M)"),
    },
    "Without a recipe": {
        "sac-pendulum": Experiment(
            "sac env=Pendulum-v1 recipe=none total_timesteps=3e4 seeds=5", "−157 (Zoo, 20k)"
        ),
        "td3-pendulum": Experiment(
            "td3 env=Pendulum-v1 total_timesteps=3e4 seeds=5", "−152 (Zoo, 20k)"
        ),
        "droq-pendulum": Experiment(_DROQ),
        "pqn-defaults": Experiment("pqn env=CartPole-v1 recipe=none seeds=8"),
        "dpo": Experiment("ppo env=CartPole-v1 recipe=none objective=dpo seeds=8"),
        "dqn-variants": Experiment(
            "dqn env=CartPole-v1 recipe=none double=true dueling=true n_step=3 seeds=5"
        ),
        "reinforce": Experiment("reinforce env=CartPole-v1 seeds=8"),
        "no-memory": Experiment(_MEMORY),
        "gru": Experiment(f"{_MEMORY} memory=gru"),
        "lstm": Experiment(f"{_MEMORY} memory=lstm"),
        "mingru": Experiment(f"{_MEMORY} memory=mingru total_timesteps=1e5"),
        "s5": Experiment(
            "ppo env=MemoryChain-bsuite recipe=none seeds=4 memory=s5 total_timesteps=1e5"
        ),
        "pqn-lstm": Experiment(_RECURRENT_PQN.format("lstm")),
        "pqn-mingru": Experiment(_RECURRENT_PQN.format("mingru")),
    },
    "Other suites": {
        "navix": Experiment("ppo env=navix/Navix-DoorKey-5x5-v0 seeds=5", metric="info/success"),
        "brax": Experiment("ppo env=brax/inverted_pendulum seeds=5"),
        "playground": Experiment("ppo env=playground/CartpoleBalance seeds=5"),
        "jumanji": Experiment(
            "ppo env=jumanji/Snake-v1 seeds=5", metric="episode_return", against_random=True
        ),
        "craftax": Experiment(
            "ppo env=craftax/Craftax-Classic-Symbolic-v1 seeds=2",
            metric="episode_return",
            against_random=True,
        ),
    },
    "Teams": {
        "ppo-spread": Experiment(f"ppo {_SPREAD}", "−27.7 (DiscoGen, 10M)"),
        "vdn-spread": Experiment(f"pqn {_SPREAD} mixer=vdn", "≈−35 (JaxMARL)"),
        "ppo-overcooked": Experiment("ppo env=jaxmarl/overcooked seeds=3"),
        "ppo-smax": Experiment("ppo env=jaxmarl/HeuristicEnemySMAX seeds=3", metric="info/won"),
    },
    "Python envs": {
        "lunarlander": Experiment("ppo env=gymnasium/LunarLander-v3 seeds=5", "242 (Zoo, 1M)"),
        "hopper": Experiment(
            "ppo env=gymnasium/Hopper-v5 seeds=3 eval_episodes=32", "2,383 (CleanRL, 1M)"
        ),
        "atari-breakout": Experiment(
            "ppo env=atari/Breakout total_timesteps=5e5 eval_episodes=4",
            "1.7 (random play)",
            metric="episode_return",
        ),
    },
}
EXPERIMENTS = {name: each for section in SECTIONS.values() for name, each in section.items()}
