"""An env of one's own: its fields are its parameters, and its dtypes are widened."""

import jax.numpy as jnp
import pytest

import eqxrl
from tests.blocks.test_blocks import roll_out
from tests.toy_envs import Match


def test_a_state_that_starts_as_an_integer_is_not_rounded():
    class Creep(Match):
        def reset(self, key):
            return jnp.zeros(1), 0

        def step(self, state, action, key):
            return eqxrl.EnvStep(jnp.zeros(1), state + 0.25, state, False, False)

    assert list(roll_out(Creep(), 3)[0].reward[:, 0]) == [0, 0.25, 0.5]


def test_a_wrapper_shows_the_env_inside_and_its_parameters():
    class Wrapper(Match):
        inner: eqxrl.AbstractEnv = None

        def reset(self, key):
            return super().reset(key)[0] * self.inner.params["g"], 0

    env = eqxrl.make_env(Wrapper(inner=eqxrl.make_env("Pendulum-v1")), prize=2, **{"INNER.g": 5})
    assert env.name == "Wrapper(Pendulum-v1)"
    assert (env.prize, env.params["inner.g"], env.inner.params["g"]) == (2, 5, 5)


def test_own_env_fields_are_parameters():
    assert eqxrl.make_env(Match(), PRIZE="3").params == {"offset": 0, "prize": 3}
    with pytest.raises(eqxrl.InputError, match="Did you mean 'prize'"):
        eqxrl.make_env(Match(), price=3)
    with pytest.raises(eqxrl.InputError, match="must be a name, or an instance"):
        eqxrl.make_env(Match)
