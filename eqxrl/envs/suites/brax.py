"""Brax."""

import types
from typing import Any, Self

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PyTree, Shaped

from eqxrl.envs.suites import scenes
from eqxrl.envs.suites.base import (
    Options,
    keyword_defaults,
)
from eqxrl.envs.suites.physics import TIMING, AbstractPhysicsEnv


class BraxEnv(AbstractPhysicsEnv):
    suite = package = "brax"
    model_attribute = "sys"
    bare_names = (
        "ant|halfcheetah|hopper|humanoid(standup)?|inverted_(double_)?pendulum|pusher|reacher"
        "|swimmer|walker2d"
    )

    @classmethod
    def _names(cls) -> list[str]:
        return list(cls.imported(".envs")._envs)

    @classmethod
    def _defaults(cls, name: str) -> Options:
        return TIMING | keyword_defaults(cls.imported(".envs")._envs[name])

    @classmethod
    def _make(cls, name: str, options: Options) -> Any:
        _mend_brax_s_fluids()
        own = {key: value for key, value in options.items() if key not in TIMING}
        return cls.imported(".envs").get_environment(name, **own)

    @classmethod
    def from_object(cls, raw: Any) -> Self:
        _mend_brax_s_fluids()
        return super().from_object(raw)

    def draw(self, state: PyTree) -> Shaped[ArrayLike, "height width 3"]:
        model = getattr(getattr(self.raw, "sys", None), "mj_model", None)
        if model is None:
            return super().draw(state)
        return scenes.draw(model, qpos=state.raw.pipeline_state.q)


def _mend_brax_s_fluids() -> None:
    """The swimmer's drag calls `clip(a_min=)`, a keyword that JAX has dropped."""

    def clip(x: Array, a_min: Any = None, a_max: Any = None, **bounds: Any) -> Array:
        return jnp.clip(x, **{"min": a_min, "max": a_max, **bounds})

    BraxEnv.imported(".fluid").jp = types.SimpleNamespace(**vars(jnp) | {"clip": clip})
