"""MuJoCo Playground."""

import contextlib
import sys
from typing import Any, Self

from jaxtyping import ArrayLike, PyTree, Shaped

from eqxrl.envs.suites import physics
from eqxrl.envs.suites.base import (
    Options,
    scalars,
)
from eqxrl.envs.suites.physics import AbstractPhysicsEnv, allow_former_clip
from eqxrl.errors import InputError, match_name
from eqxrl.trees import leaves_by_path


class PlaygroundEnv(AbstractPhysicsEnv):
    suite, package = "playground", "mujoco_playground"
    model_attribute = "_mjx_model"
    bare_names = (
        "(Acrobot|Cartpole|Pendulum)(Balance|Swingup)(Sparse)?|BallInCup|PointMass|SwimmerSwimmer6"
        "|(Cheetah|Finger|Fish|Hopper|Humanoid|Reacher|Walker)"
        "(Run|Spin|Swim|Hop|Stand|Walk|(Turn)?(Easy|Hard))"
        "|(Apollo|Barkour|Berkeley|G1|Go1|H1|Op3|Spot|T1|Aloha|Panda|Leap|Aero)"
        "(Joystick|Humanoid|Getup|Hand|Foot|Inplace|Flat|Single|Pick|Open|Robotiq|Cube)[a-z]*"
    )

    @classmethod
    def _names(cls) -> list[str]:
        # Not `registry.ALL_ENVS`, which lacks those that a user has registered.
        groups = ("dm_control_suite", "locomotion", "manipulation")
        return [name for group in groups for name in getattr(cls.imported(), group).ALL_ENVS]

    @classmethod
    def _defaults(cls, name: str) -> Options:
        config = leaves_by_path(
            cls.imported().registry.get_default_config(name).to_dict(),
            is_leaf=lambda node: not isinstance(node, dict),
        )
        return {
            path.replace("/", "."): "jax" if path == "impl" else value
            for path, value in scalars(config).items()
            if not path.startswith("vision")  # its cameras fix the size of the batch
        }

    @classmethod
    def _make(cls, name: str, options: Options) -> Any:
        playground = cls.imported()
        if "impl" in options:
            options["impl"] = match_name("back end", options["impl"], ["jax", "warp"])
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
        cls._mend_clips()
        return playground.registry.load(name, config_overrides=options)

    @classmethod
    def from_object(cls, raw: Any) -> Self:
        cls._mend_clips()
        return super().from_object(raw)

    @classmethod
    def _mend_clips(cls) -> None:
        for module in ("leap_hand.reorient", "franka_emika_panda_robotiq.push_cube"):
            allow_former_clip(cls.imported(f"._src.manipulation.{module}"))

    @property
    def params(self) -> Options:
        idle = () if self._uses_warp else ("impl", *physics.SIZES)
        return {name: value for name, value in super().params.items() if name not in idle}

    @property
    def _uses_warp(self) -> bool:
        return self.raw.mjx_model.impl.value == "warp"

    def draw(self, state: PyTree) -> Shaped[ArrayLike, "height width 3"]:
        pose = {name: getattr(state.raw.data, name) for name in ("qpos", "mocap_pos", "mocap_quat")}
        return physics.draw(self.raw.mj_model, **pose)

    def _own_randomizer(self) -> physics.Randomizer | None:
        name = (self.registered_name or "").partition("/")[2]
        with contextlib.redirect_stdout(None):  # where it has none, it prints so
            return self.imported().registry.get_domain_randomizer(name)

    def _stored(self, raw: Any) -> Any:
        return physics.without_shared(raw) if self._uses_warp else raw

    def _restored(self, stored: Any) -> Any:
        return physics.with_shared(stored, self.raw.mj_model) if self._uses_warp else stored
