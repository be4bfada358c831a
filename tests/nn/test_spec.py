"""An agent's `network_spec` gives its network, its implied settings and its refusals."""

import equinox as eqx
import jax
import pytest

import eqxrl
from eqxrl import nn
from tests.helpers import KEY


class Tiny(eqxrl.DQN):
    @property
    def network_spec(self):
        usual = {"hidden_sizes": (3,), "activation": "tanh"}
        return nn.Spec(nn.QNetwork, usual, settings=("dueling",)).with_options(outputs=5)


def architecture(agent):
    return dict(jax.eval_shape(agent.init_network, KEY).architecture)


def test_a_setting_goes_before_its_usual_value():
    agent = Tiny("CartPole-v1", activation="elu", dueling=True)
    assert agent.implied_settings == {"hidden_sizes": (3,), "activation": "elu", "dueling": True}
    assert architecture(agent) == {"torso": "mlp", "outputs": 5, **agent.implied_settings}


def test_a_factory_is_held_to_the_spec():
    with pytest.raises(eqxrl.InputError, match="dueling=true: would have no effect beside"):
        Tiny("CartPole-v1", network=nn.QNetwork, dueling=True)
    with pytest.raises(eqxrl.InputError, match="a row of 5 numbers per action"):
        architecture(Tiny("CartPole-v1", network=nn.QNetwork))
    with pytest.raises(eqxrl.InputError, match="must return a callable"):
        architecture(Tiny("CartPole-v1", network=lambda *_, key: eqx.Module()))


def test_any_function_can_be_the_default():
    def default(observation_space, action_space, *, key, torso, width):
        return observation_space.shape, torso, width

    env = eqxrl.make_env("CartPole-v1")
    assert nn.build_network("mlp", default, env, KEY, width=7, frame_stack=2) == ((2, 4), "mlp", 7)
