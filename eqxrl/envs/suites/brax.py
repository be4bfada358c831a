"""The adapter for Brax."""

from typing import Any, Self

from jaxtyping import ArrayLike, PyTree, Shaped

from eqxrl._compat import BRAX_MODEL, brax_env_classes, patch_brax
from eqxrl.envs.suites.base import Options, keyword_defaults
from eqxrl.envs.suites.drawing import draw_mujoco
from eqxrl.envs.suites.physics import TIMING, AbstractPhysicsEnv


class BraxEnv(AbstractPhysicsEnv):
    suite = package = "brax"
    model_attribute = BRAX_MODEL
    bare_names = (
        "ant|halfcheetah|hopper|humanoid(standup)?|inverted_(double_)?pendulum|pusher|reacher"
        "|swimmer|walker2d"
    )

    @classmethod
    def _names(cls) -> list[str]:
        return list(brax_env_classes(cls.imported(".envs")))

    @classmethod
    def _defaults(cls, name: str) -> Options:
        return TIMING | keyword_defaults(brax_env_classes(cls.imported(".envs"))[name])

    @classmethod
    def _make(cls, name: str, options: Options) -> Any:
        patch_brax()
        own = {key: value for key, value in options.items() if key not in TIMING}
        return cls.imported(".envs").get_environment(name, **own)

    @classmethod
    def from_object(cls, raw: Any) -> Self:
        patch_brax()
        return super().from_object(raw)

    def draw(self, state: PyTree) -> Shaped[ArrayLike, "height width 3"]:
        model = getattr(getattr(self.raw, "sys", None), "mj_model", None)
        if model is None:
            return super().draw(state)
        return draw_mujoco(model, qpos=state.raw.pipeline_state.q)
