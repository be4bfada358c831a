"""Brax."""

from typing import Any, Self

from jaxtyping import ArrayLike, PyTree, Shaped

from eqxrl.envs.suites import physics
from eqxrl.envs.suites.base import (
    Options,
    keyword_defaults,
)
from eqxrl.envs.suites.physics import TIMING, AbstractPhysicsEnv, allow_former_clip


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
        return physics.draw(model, qpos=state.raw.pipeline_state.q)


def _mend_brax_s_fluids() -> None:
    allow_former_clip(BraxEnv.imported(".fluid"))  # the swimmer's drag
