"""States of MuJoCo Warp, in which every array has an axis for the envs.

Warp keeps the contacts of all its worlds in one list, which cannot be restarted env by env. Each
step finds them anew, so they are left out between steps.
"""

import importlib
from typing import Any

from eqxrl.trees import Packed

SIZES = ("naconmax", "naccdmax", "njmax")
"""The entries of a config that only Warp reads."""


def without_shared(state: Any) -> Any:
    types, inside = importlib.import_module("mujoco.mjx.warp.types"), state.data._impl
    own = {x: value for x, value in vars(inside).items() if x not in types.DATA_NON_VMAP}
    sizes = {name: int(getattr(inside, name)) for name in (*SIZES, "nvmax")}
    return state.replace(data=state.data.replace(_impl=(own, Packed(sizes))))


def with_shared(state: Any, mj_model: Any) -> Any:
    own, sizes = state.data._impl
    blank = importlib.import_module("mujoco.mjx").make_data(mj_model, impl="warp", **sizes.unpack())
    return state.replace(data=state.data.replace(_impl=blank._impl.replace(**own)))
