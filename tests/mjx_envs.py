"""A small robot, written as Playground's locomotion envs are, that needs no download."""

import jax
import jax.numpy as jnp
import mujoco
from ml_collections import config_dict
from mujoco import mjx
from mujoco_playground import MjxEnv, State
from mujoco_playground._src import mjx_env

_XML = """
<mujoco>
  <option iterations="2" ls_iterations="4"/>
  <worldbody>
    <light pos="0 -1 3"/>
    <geom type="plane" size="5 5 0.1" condim="1"/>
    <body pos="0 0 0.1">
      <camera name="track" mode="trackcom" pos="0 -1 0.3" xyaxes="1 0 0 0 0.3 1"/>
      <joint name="along" type="slide" axis="1 0 0"/>
      <joint name="up" type="slide" axis="0 0 1"/>
      <geom type="sphere" size="0.1" mass="1" condim="1" rgba="1 0 0 1"/>
    </body>
  </worldbody>
  <actuator><motor joint="along" gear="10"/></actuator>
</mujoco>
"""


def default_config():
    return config_dict.create(
        ctrl_dt=0.02,
        sim_dt=0.01,
        episode_length=20,
        action_repeat=1,
        reward_config=config_dict.create(scales=config_dict.create(tracking=1.0)),
        impl="warp",
        naconmax=256,
        njmax=4,
    )


class Puck(MjxEnv):
    """Slide over a smooth floor at the commanded speed. Only the critic is told the mass."""

    xml_path, action_size = "", 1

    def __init__(self, config=None, config_overrides=None):
        super().__init__(config or default_config(), config_overrides)
        self._mj_model = mujoco.MjModel.from_xml_string(_XML)
        self._mj_model.opt.timestep = self.sim_dt
        self._mjx_model = mjx.put_model(self._mj_model, impl=self._config.impl)
        self._get_obs = self._observe  # bound to this object, as in some of Playground's own

    @property
    def mj_model(self):
        return self._mj_model

    @property
    def mjx_model(self):
        return self._mjx_model

    def _observe(self, data, info):
        state = jnp.array([data.qvel[0], info["command"]])
        hidden = jnp.array([self.mjx_model.body_mass[1], data.qpos[1]])
        return {"state": state, "privileged_state": jnp.concatenate([state, hidden])}

    def reset(self, rng):
        rng, key = jax.random.split(rng)
        sizes = {name: self._config[name] for name in ("impl", "naconmax", "njmax")}
        data = mjx.forward(self.mjx_model, mjx_env.make_data(self.mj_model, **sizes))
        info = {"rng": rng, "command": jax.random.uniform(key, minval=-1, maxval=1)}
        zero = jnp.zeros(())
        return State(data, self._get_obs(data, info), zero, zero, {"reward/tracking": zero}, info)

    def step(self, state, action):
        data = mjx_env.step(self.mjx_model, state.data, action, self.n_substeps)
        tracking = 1 - abs(data.qvel[0] - state.info["command"])
        reward = self._config.reward_config.scales.tracking * tracking
        state.metrics["reward/tracking"] = reward
        done = (abs(data.qvel[0]) > 3).astype(float)
        return state.replace(
            data=data, obs=self._get_obs(data, state.info), reward=reward, done=done
        )


def domain_randomize(model, rng):
    """A mass from 1 to 2 for each env, and for all of them twice the gear."""
    scales = jax.vmap(lambda key: jax.random.uniform(key, (1,), minval=1, maxval=2))(rng)
    in_axes = jax.tree.map(lambda _: None, model).tree_replace({"body_mass": 0})
    changes = {"body_mass": scales * model.body_mass, "actuator_gear": 2 * model.actuator_gear}
    return model.tree_replace(changes), in_axes
