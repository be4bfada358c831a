"""Brax and MuJoCo Playground, which share one interface.

Their training wrappers replay one cached start and lose the final observation, so the raw env is
used, and its steps are counted here.
"""

import sys
import types
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from eqxrl.envs.interface import EnvStep
from eqxrl.envs.spaces import Box
from eqxrl.envs.suites.base import (
    AbstractSuiteEnv,
    Held,
    Options,
    RawKey,
    buried_wrapper,
    keyword_defaults,
    scalars,
)
from eqxrl.errors import InputError
from eqxrl.trees import cast_like, leaves_by_path

# A GPU multiplies in TF32 by default, whose three digits are too few for a constraint solver.
_PRECISION = "highest"
_TIMING = {"episode_length": 1000, "action_repeat": 1}
_TRAINING_WRAPPERS = ("AutoResetWrapper", "BraxAutoResetWrapper", "EpisodeWrapper", "VmapWrapper")


class _State(NamedTuple):
    raw: Any
    steps: Int[Array, ""]
    totals: dict[str, Float[Array, "..."]]
    """The env's metrics, summed over the episode as the suites' own trainers report them."""


class _AbstractPhysicsEnv(AbstractSuiteEnv):
    @classmethod
    def from_object(cls, raw: Any) -> Self:
        layers = [raw]
        while "env" in vars(layers[-1]):
            layers.append(layers[-1].env)
        training = [layer for layer in layers if type(layer).__name__ in _TRAINING_WRAPPERS]
        if training != layers[: len(training)]:
            raise buried_wrapper(raw, training[-1])
        if any("DomainRandomization" in type(layer).__name__ for layer in layers):
            raise InputError(
                f"env=<{type(raw).__name__}>: its domain randomisation fixes a batch of envs, and "
                "eqxrl does its own batching. Pass an env that randomises itself in reset."
            )
        sources = [_TIMING, getattr(raw, "_config", {}), *map(vars, training)]
        timing = {x: each[x] for each in sources for x in _TIMING if x in each}
        return cls(Held(layers[len(training)]), tuple(timing.items()))

    @property
    def action_space(self) -> Box:
        # Not the actuators' range: an env that has another one rescales from this.
        return Box(-1, 1, (self.raw.action_size,))

    def _reset(self, key: RawKey) -> tuple[PyTree, _State]:
        with jax.default_matmul_precision(_PRECISION):
            raw = self.raw.reset(key)
        totals = {name: jnp.zeros(jnp.shape(x), jnp.float32) for name, x in raw.metrics.items()}
        return raw.obs, _State(raw, jnp.int32(0), totals)

    def _step(self, state: _State, action: Float[Array, " action"], key: RawKey) -> EnvStep:
        def once(raw: Any, _: None) -> tuple[Any, Array]:
            # These envs write into the dicts of the state that they are given.
            raw = cast_like(self.raw.step(jax.tree.map(lambda x: x, raw), action), raw)
            return raw, raw.reward

        repeat = self.params["action_repeat"]
        with jax.default_matmul_precision(_PRECISION):
            raw, rewards = jax.lax.scan(once, state.raw, length=repeat)
        totals = {name: total + raw.metrics[name] for name, total in state.totals.items()}
        state = _State(raw, state.steps + repeat, totals)
        truncated = state.steps >= self.params["episode_length"]
        return EnvStep(raw.obs, state, rewards.sum(), raw.done > 0, truncated, totals)


class BraxEnv(_AbstractPhysicsEnv):
    suite = package = "brax"
    bare_names = (
        "ant|halfcheetah|hopper|humanoid(standup)?|inverted_(double_)?pendulum|pusher|reacher"
        "|swimmer|walker2d"
    )

    @classmethod
    def _names(cls) -> list[str]:
        return list(cls.imported(".envs")._envs)

    @classmethod
    def _defaults(cls, name: str) -> Options:
        return _TIMING | keyword_defaults(cls.imported(".envs")._envs[name])

    @classmethod
    def _make(cls, name: str, options: Options) -> Any:
        _mend_brax_s_fluids()
        own = {key: value for key, value in options.items() if key not in _TIMING}
        return cls.imported(".envs").get_environment(name, **own)

    @classmethod
    def from_object(cls, raw: Any) -> Self:
        _mend_brax_s_fluids()
        return super().from_object(raw)


def _mend_brax_s_fluids() -> None:
    """The swimmer's drag calls `clip(a_min=)`, a keyword that JAX has dropped."""

    def clip(x: Array, a_min: Any = None, a_max: Any = None, **bounds: Any) -> Array:
        return jnp.clip(x, **{"min": a_min, "max": a_max, **bounds})

    BraxEnv.imported(".fluid").jp = types.SimpleNamespace(**vars(jnp) | {"clip": clip})


class PlaygroundEnv(_AbstractPhysicsEnv):
    suite, package = "playground", "mujoco_playground"
    bare_names = (
        "(Acrobot|Cartpole|Pendulum)(Balance|Swingup)(Sparse)?|BallInCup|PointMass|SwimmerSwimmer6"
        "|(Cheetah|Finger|Fish|Hopper|Humanoid|Reacher|Walker)"
        "(Run|Spin|Swim|Hop|Stand|Walk|(Turn)?(Easy|Hard))"
        "|(Apollo|Barkour|Berkeley|G1|Go1|H1|Op3|Spot|T1|Aloha|Panda|Leap|Aero)"
        "(Joystick|Humanoid|Getup|Hand|Foot|Inplace|Flat|Single|Pick|Open|Robotiq|Cube)[a-z]*"
    )

    @classmethod
    def _names(cls) -> list[str]:
        return list(cls.imported().registry.ALL_ENVS)

    @classmethod
    def _defaults(cls, name: str) -> Options:
        config = leaves_by_path(
            cls.imported().registry.get_default_config(name).to_dict(),
            is_leaf=lambda node: not isinstance(node, dict),
        )
        # The rest belong to the Warp back end and its cameras.
        return {
            path.replace("/", "."): value
            for path, value in scalars(config).items()
            if not path.startswith(("impl", "vision", "nacon", "naccd", "njmax"))
        }

    @classmethod
    def _make(cls, name: str, options: Options) -> Any:
        playground = cls.imported()
        has_models = cls.imported("._src.mjx_env").MENAGERIE_PATH.exists()
        if name not in playground.dm_control_suite.ALL_ENVS and not has_models:
            raise InputError(
                f"env=playground/{name}: it needs robot models, which Playground downloads. To "
                f'allow that, run once: {sys.executable} -c "from mujoco_playground import '
                f"registry; registry.load('{name}')\""
            )
        # Its reachers compare versions as text, and so call a method that MuJoCo has renamed.
        spec = sys.modules["mujoco"].MjSpec
        spec.find_body = getattr(spec, "find_body", spec.body)
        return playground.registry.load(name, config_overrides={**options, "impl": "jax"})

    @classmethod
    def from_object(cls, raw: Any) -> Self:
        if raw.mjx_model.impl.value != "jax":  # the state would lack an axis for the envs
            raise InputError(
                f"env=<{type(raw).__name__}>: eqxrl needs Playground's JAX back end. Load it with "
                'config_overrides={"impl": "jax"}.'
            )
        return super().from_object(raw)
