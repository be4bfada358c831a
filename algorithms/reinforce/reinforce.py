"""REINFORCE with a learned baseline (Williams 1992): a whole agent, on public names alone."""

from typing import Any, NamedTuple

import jax
import optax
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

import eqxrl
from eqxrl import blocks, nn


class State(NamedTuple):
    learner: blocks.Learner
    collector: blocks.Collector


class Reinforce(eqxrl.AbstractAgent[State]):
    """REINFORCE: one gradient step per rollout, on Monte Carlo returns less a baseline."""

    total_timesteps: int = 500_000
    num_envs: int = 8
    num_steps: int = 128
    lr: float = 3e-3
    gamma: float = 0.99
    hidden_sizes: tuple[int, ...] = (64, 64)
    ent_coef: float = eqxrl.setting(0.01, "Weight of the entropy bonus.", at_least=0)

    @property
    def steps_per_iteration(self) -> int:
        return self.num_envs * self.num_steps

    def init(self, key: PRNGKeyArray) -> State:
        network_key, env_key = jax.random.split(key)
        spaces = (self.env.observation_space, self.env.action_space)
        network = nn.ActorCritic(*spaces, key=network_key, hidden_sizes=self.hidden_sizes)
        collector = blocks.Collector.init(self.env, env_key, self.num_envs)
        return State(blocks.Learner.init(network, optax.adam), collector)

    def step(
        self, state: State, iteration: Int[Array, ""], key: PRNGKeyArray
    ) -> tuple[State, eqxrl.Report]:
        def choose(output: Any, obs: PyTree[Array], key: PRNGKeyArray) -> Any:
            return blocks.mask_distribution(output[0], obs, self.env.action_space).sample(seed=key)

        action_key, env_key, loss_key = jax.random.split(key, 3)
        keys = jax.random.split(action_key, (self.num_steps, self.num_envs))
        network = state.learner.network
        collector, rollout, episodes = state.collector.roll_out(
            self.env, network, choose, keys, env_key
        )
        # Where the rollout or a time limit cuts an episode short, the baseline values the rest.
        next_value = jax.vmap(lambda obs: blocks.state_values(network, obs, None))(rollout.next_obs)
        ends = {"terminal": rollout.terminated, "ended": rollout.ended, "invalid": rollout.invalid}
        returns = blocks.lambda_returns(
            rollout.reward, next_value, **ends, gamma=self.gamma, trace_lambda=1.0
        )
        baseline = jax.vmap(lambda obs: blocks.state_values(network, obs, None))(rollout.obs)
        samples = blocks.flatten((rollout.obs, rollout.action, returns, baseline, rollout.invalid))
        learner, metrics = state.learner.update(lambda x: self.loss(x, samples, loss_key), self.lr)
        return State(learner, collector), eqxrl.Report(episodes, metrics)

    def policy(self, state: State) -> eqxrl.Policy:
        return eqxrl.Policy(
            state.learner.network, self.env.observation_space, self.env.action_space
        )

    def loss(self, network: Any, samples: Any, key: PRNGKeyArray) -> tuple[Array, blocks.Metrics]:
        def one(network: Any, obs: Any, action: Array, target: Array, base: Array) -> Any:
            output, space = network(obs), self.env.action_space
            log_prob, entropy, value = blocks.read_output(space, output, obs, action)
            return 0.5 * (target - value) ** 2 - log_prob * (target - base), entropy

        *inputs, invalid = samples
        terms, statistics = blocks.apply_in_training(network, *inputs, key=key, through=one)
        loss, entropy = (blocks.valid_mean(each, invalid) for each in terms)
        return loss - self.ent_coef * entropy, {"entropy": entropy, **statistics}


if __name__ == "__main__":
    eqxrl.main(Reinforce)
