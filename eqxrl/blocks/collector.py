"""Gather experience."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree, Shaped

from eqxrl.blocks.actions import to_env_action
from eqxrl.blocks.calls import Network, keys_for
from eqxrl.blocks.frames import pushed, restarted, stacked_space
from eqxrl.blocks.loops import scan
from eqxrl.blocks.memory import after_action, forward, initial_memory
from eqxrl.blocks.minibatches import flatten
from eqxrl.blocks.normalizers import ObservationNormalizer
from eqxrl.blocks.one_kernel import scan_envs
from eqxrl.blocks.rollout import EnvBatch
from eqxrl.blocks.transitions import Episodes, Transition
from eqxrl.envs.interface import AbstractEnv
from eqxrl.envs.spaces import zeros_of
from eqxrl.trees import select


class Collector(eqx.Module):
    """Envs, with the statistics of their observations and what a network remembers of each."""

    envs: EnvBatch
    normalizer: ObservationNormalizer
    memory: PyTree[Array]
    frames: PyTree[Array] = None

    @staticmethod
    def init(
        env: AbstractEnv,
        key: PRNGKeyArray,
        num_envs: int,
        *,
        normalize_obs: bool = False,
        network: Network | None = None,
        frame_stack: int = 1,
    ) -> "Collector":
        """The `network` matters only if it is recurrent.

        With a `frame_stack`, every observation that the collector gives is a stack of the latest.
        """
        envs = EnvBatch.reset(env, key, num_envs)
        normalizer = ObservationNormalizer(env.observation_space, enabled=normalize_obs)
        memory = jax.tree.map(lambda x: jnp.repeat(x[None], num_envs, 0), initial_memory(network))
        normalizer = select(envs.bad_start.all(), normalizer, normalizer.update(envs.obs))
        if frame_stack == 1:
            return Collector(envs, normalizer, memory)
        blank = jax.tree.leaves(zeros_of(stacked_space(env.observation_space, frame_stack)))
        blank = jax.tree.unflatten(jax.tree.structure(envs.obs), blank)
        return Collector(envs, normalizer, memory, jax.vmap(restarted, (None, 0))(blank, envs.obs))

    def blank_transition(self, env: AbstractEnv) -> Transition:
        """A transition with the shapes and dtypes of those that `step` gives, for a buffer."""
        blank = self.envs.blank_transition(env)
        return (
            blank if self.frames is None else blank._replace(obs=self.frames, next_obs=self.frames)
        )

    @property
    def obs(self) -> PyTree[Array]:
        """What each env shows now, normalised."""
        return self.normalizer(self.envs.obs if self.frames is None else self.frames)

    def step(
        self,
        env: AbstractEnv,
        action: Shaped[Array, "env ..."],
        chance: PyTree,
        *,
        squashed: bool = False,
    ) -> tuple["Collector", Transition, Episodes]:
        """One vector step. The transition has raw observations, which suit a replay buffer.

        It keeps `action` as it was given, before `to_env_action` clipped or scaled it, and leaves
        the memory to `roll_out`.
        """
        env_action = to_env_action(env.action_space, action, squashed=squashed)
        envs, transition, episodes = self.envs.step(env, env_action, chance)
        if (frames := self.frames) is not None:
            reached = jax.vmap(pushed)(frames, transition.next_obs)
            transition = transition._replace(obs=frames, next_obs=reached)
            frames = jax.vmap(select)(
                transition.ended, jax.vmap(restarted)(frames, envs.obs), reached
            )
        collector = Collector(envs, self.normalizer.update(envs.obs), self.memory, frames)
        return collector, transition._replace(action=action.astype(env_action.dtype)), episodes

    def normalize(self, batch: Transition) -> Transition:
        """Raw transitions, by the statistics as they are now."""
        obs, next_obs = self.normalizer(batch.obs), self.normalizer(batch.next_obs)
        return batch._replace(obs=obs, next_obs=next_obs)

    def roll_out(
        self,
        env: AbstractEnv,
        network: Network,
        choose: Callable[[Any, PyTree[Array], Array], Array],
        noise: Shaped[Array, "step env ..."],
        key: PRNGKeyArray,
        *,
        digest: Callable[[Transition], PyTree[Array]] | None = None,
        pieces: int = 1,
        squash: bool = False,
    ) -> tuple["Collector", Any, Episodes]:
        """Take a step for each row of `noise`, with the action `choose(output, obs, noise)`.

        `output` is the network's for one observation. The rollout has the observations as the
        network saw them, and the memory that it had before each.

        With `digest`, what it makes of the transitions comes back in their place, shaped
        `[step, env]` too. It is given them as flat batches, in up to so many `pieces`, each as
        soon as it is collected. What it leaves out, such as `next_obs`, is never held whole.

        With `squash`, the `tanh` of an action spans the env's bounds. The rollout has it as chosen.
        """

        def act(obs: PyTree[Array], memory: PyTree[Array], noise: Array, key: Any) -> Any:
            output, memory = forward(network, obs, memory, key)
            action = choose(output, obs, noise)
            return action, after_action(network, memory, action)

        def step(over_envs: Any, before: Collector, randomness: Any) -> Any:
            noise, network_keys, chance = randomness
            action, memory = over_envs(act)(before.obs, before.memory, noise, network_keys)
            taken = jnp.tanh(action) if squash else action
            after, transition, episodes = before.step(env, taken, chance, squashed=squash)
            if squash:
                transition = transition._replace(action=action)
            blank = initial_memory(network)
            memory = jax.vmap(select, (0, None, 0))(transition.ended, blank, memory)
            transition = after.normalize(transition)._replace(obs=before.obs, memory=before.memory)
            return dataclasses.replace(after, memory=memory), (transition, episodes)

        def collect_piece(before: Collector, randomness: Any) -> Any:
            after, (rollout, episodes) = scan_envs(step, before, randomness, num_envs, network)
            if digest is not None:
                rollout = _unflatten(digest(flatten(rollout)), len(rollout.reward))
            return after, (rollout, episodes)

        num_steps, num_envs = noise.shape[:2]
        network_keys = keys_for(network, key, (num_steps, num_envs))
        randomness = (noise, network_keys, self.envs.draw_chance(env, key, num_steps))
        pieces = max(count for count in range(1, pieces + 1) if num_steps % count == 0)
        if pieces == 1:
            collector, outputs = collect_piece(self, randomness)
            return collector, *outputs
        collector, outputs = scan(collect_piece, self, _unflatten(randomness, pieces))
        return collector, *flatten(outputs)


def _unflatten(tree: PyTree[Array], parts: int) -> PyTree[Array]:
    return jax.tree.map(lambda x: x.reshape(parts, len(x) // parts, *x.shape[1:]), tree)
