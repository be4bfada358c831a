"""The adapter for MuJoCo Playground, on MJX in JAX or on MuJoCo Warp."""

import contextlib
import importlib
import sys
from typing import Any, Self

from jaxtyping import ArrayLike, PyTree, Shaped

from eqxrl import _compat
from eqxrl.envs.suites.base import Options, scalars
from eqxrl.envs.suites.drawing import draw_mujoco
from eqxrl.envs.suites.physics import AbstractPhysicsEnv, Randomizer
from eqxrl.errors import InputError, match_name
from eqxrl.trees import Packed, leaves_by_path

_WARP_SIZES = ("naconmax", "naccdmax", "njmax")  # the entries of a config that only Warp reads


class PlaygroundEnv(AbstractPhysicsEnv):
    suite, package = "playground", "mujoco_playground"
    model_attribute = _compat.PLAYGROUND_MODEL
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
        has_models = _compat.playground_has_robot_models()
        if name not in playground.dm_control_suite.ALL_ENVS and not has_models:
            raise InputError(
                f"env=playground/{name}: it needs robot models, which Playground downloads. To "
                f'allow that, run once: {sys.executable} -c "from mujoco_playground import '
                f"registry; registry.load('{name}')\""
            )
        _compat.patch_playground()
        return playground.registry.load(name, config_overrides=options)

    @classmethod
    def from_object(cls, raw: Any) -> Self:
        _compat.patch_playground()
        return super().from_object(raw)

    @property
    def params(self) -> Options:
        unused = () if self._uses_warp else ("impl", *_WARP_SIZES)
        return {name: value for name, value in super().params.items() if name not in unused}

    @property
    def _uses_warp(self) -> bool:
        return self.raw.mjx_model.impl.value == "warp"

    def draw(self, state: PyTree) -> Shaped[ArrayLike, "height width 3"]:
        pose = {name: getattr(state.raw.data, name) for name in ("qpos", "mocap_pos", "mocap_quat")}
        return draw_mujoco(self.raw.mj_model, **pose)

    def _own_randomizer(self) -> Randomizer | None:
        name = (self.registered_name or "").partition("/")[2]
        with contextlib.redirect_stdout(None):  # where it has none, it prints so
            return self.imported().registry.get_domain_randomizer(name)

    # Warp keeps the contacts of all its worlds in one list, which cannot be reset env by env. Each
    # step finds them anew, so they are left out between steps, and every array has an env axis.

    def _stored(self, raw: Any) -> Any:
        if not self._uses_warp:
            return raw
        warp, shared = _compat.mjx_backend_data(raw.data), _compat.warp_shared_fields()
        own = {name: value for name, value in vars(warp).items() if name not in shared}
        sizes = {name: int(getattr(warp, name)) for name in (*_WARP_SIZES, "nvmax")}
        return raw.replace(data=_compat.with_mjx_backend_data(raw.data, (own, Packed(sizes))))

    def _restored(self, stored: Any) -> Any:
        if not self._uses_warp:
            return stored
        own, sizes = _compat.mjx_backend_data(stored.data)
        mjx = importlib.import_module("mujoco.mjx")
        blank = mjx.make_data(self.raw.mj_model, impl="warp", **sizes.unpack())
        warp = _compat.mjx_backend_data(blank).replace(**own)
        return stored.replace(data=_compat.with_mjx_backend_data(stored.data, warp))
