"""A parameter that changes nothing is refused, wherever it is given."""

import jax
import jax.numpy as jnp
import pytest

import eqxrl
from tests.toy_envs import Match


class Knobs(Match):
    idle_float: float = 1.0
    idle_count: int = 1
    reach: float = 1.0
    choices: int = 0
    wind: float = 0.0
    windy: bool = False
    table_seed: int = 0

    @property
    def action_space(self):
        return eqxrl.Discrete(self.choices) if self.choices else eqxrl.Box(-self.reach, 1, ())

    def step(self, state, action, key):
        table = jax.random.normal(jax.random.key(self.table_seed))
        step = super().step(state, action, key)
        return step._replace(reward=step.reward + table + (self.wind if self.windy else 0))


@pytest.mark.parametrize("params", [{"idle_float": 2}, {"idle_count": 2}, {"wind": 2}])
def test_an_unread_parameter_cannot_be_set(params):
    [name] = params
    with pytest.raises(eqxrl.InputError, match=f"env_params.{name}=2.*Knobs never reads {name}"):
        eqxrl.make_env(Knobs(), prize=3, **params)


@pytest.mark.parametrize(
    "params", [{"reach": 2}, {"choices": 3}, {"wind": 2, "windy": True}, {"table_seed": 1}]
)
def test_one_that_a_space_or_a_switch_reads_can(params):
    assert eqxrl.make_env(Knobs(), **params).params.items() >= params.items()


def test_every_recorded_value_can_be_given_back():
    env = eqxrl.make_env("CartPole-v1", gravity=5, max_steps_in_episode=7)
    assert eqxrl.make_env("CartPole-v1", **env.params).params == env.params


def test_it_cannot_be_swept_by_a_command_by_run_or_by_vmap(command):
    status, _, err = command("ppo env=CartPole-v1 env_params.masscart=1,50")
    assert status == 2
    assert "CartPole-v1 never reads masscart" in " ".join(err.split())
    with pytest.raises(eqxrl.InputError, match="never reads masscart"):
        eqxrl.run(eqxrl.PPO("CartPole-v1"), sweep={"env_params.MassCart": [1, 50]})
    with pytest.raises(eqxrl.InputError, match="never reads masscart"):
        jax.vmap(lambda mass: eqxrl.make_env("CartPole-v1", masscart=mass))(jnp.ones(2))
