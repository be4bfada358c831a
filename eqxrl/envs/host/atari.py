"""Atari games with the standard preprocessing, through ale-py's vector env."""

import functools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from eqxrl.envs.host.base import AbstractHostedEnv, AbstractVectorEnv, Spaces, VectorStep
from eqxrl.envs.suites.base import Held, Options
from eqxrl.errors import match_name
from eqxrl.settings import AbstractOptions, defaults_of, setting, settings_of

_FULL_COLOUR = {"img_height": 210, "img_width": 160, "grayscale": False, "stack_num": 1}
_MOST_PRESSES = 20


class AtariParams(AbstractOptions):
    sticky_actions: float = setting(
        0.0, "Probability that a frame repeats the previous action.", at_least=0, at_most=1
    )
    terminal_on_life_loss: bool = setting(
        True,
        "Treat a lost life as terminal in training. Reported returns are still of whole games.",
    )
    clip_reward: bool = setting(
        True, "Train on the sign of each reward. Reported returns are unclipped."
    )
    press_fire: bool = setting(
        True,
        "Press FIRE at the start of each life, in games that have it. This replaces the agent's "
        "first action, or its first few if actions are sticky.",
    )
    noop_max: int = setting(
        30, "Maximum number of no-ops at the start of a game.", at_least=0, at_most=1000
    )
    frame_skip: int = setting(
        4,
        "Frames that each action is repeated for, which count as one step.",
        at_least=1,
        at_most=100,
    )
    max_frames: int = setting(
        108_000, "Frames after which a game is truncated.", at_least=1, at_most=10**9
    )
    full_action_space: bool = setting(
        False, "Use all 18 actions, instead of the game's minimal set."
    )
    threads: int = setting(
        0, "Threads that step the games; 0 is one per core.", at_least=0, at_most=1024
    )


class AtariEnv(AbstractHostedEnv):
    """Observations are the last four grey frames, as bytes `[4, 84, 84]`, the oldest first."""

    suite = "atari"
    package = "ale_py"

    @classmethod
    def names(cls) -> list[str]:
        return list(_games())

    @classmethod
    def from_name(cls, name: str) -> Self:
        name = match_name("env", name, cls.names())
        return cls(_games()[name], name)

    def _default_params(self) -> Options:
        return defaults_of(AtariParams)

    def _convert(self, name: str, value: Any, default: Any) -> Any:
        return settings_of(AtariParams)[name](value)

    def _find_spaces(self) -> Spaces:
        envs = self.vector_env(1)
        return Spaces(envs.single_observation_space, envs.single_action_space, stacked_frames=4)

    def open(self, seeds: Sequence[int], *, drawn: bool = False) -> AbstractVectorEnv:
        # The vector env shows only what it has processed. A twin plays the same game in colour.
        twin = self.vector_env(len(seeds), **_FULL_COLOUR) if drawn else None
        return _AtariVectorEnv(self.vector_env(len(seeds)), twin, seeds, AtariParams(**self.params))

    def vector_env(self, num_envs: int, **image_options: Any) -> Any:
        params = AtariParams(**self.params)
        return self.imported(".vector_env").AtariVectorEnv(
            self.source.raw,
            num_envs,
            num_threads=params.threads,
            max_num_frames_per_episode=params.max_frames,
            repeat_action_probability=float(params.sticky_actions),
            full_action_space=params.full_action_space,
            frameskip=params.frame_skip,
            maxpool=params.frame_skip > 1,
            noop_max=params.noop_max + 1,  # it draws fewer than this
            # It would press FIRE before the no-ops, so that every first serve were the same.
            use_fire_reset=False,
            # Its own clipping hides the score, and its own episodic life restarts the game.
            reward_clipping=False,
            episodic_life=False,
            **image_options,
        )


class _AtariVectorEnv(AbstractVectorEnv):
    def __init__(self, envs: Any, twin: Any, seeds: Sequence[int], params: AtariParams) -> None:
        self._envs, self._twin, self._seeds, self._params = envs, twin, np.array(seeds), params
        actions = [action.name for action in envs.ale.get_action_set()]
        self._fire = actions.index("FIRE") if params.press_fire and "FIRE" in actions else None
        self._lives, self._steps_alive = np.zeros((2, len(seeds)), int)
        self._presses = _presses_of_fire(params)
        self._image: Any = None

    def reset(self) -> Any:
        return self._reset(seed=self._seeds)

    def step(self, actions: np.ndarray) -> VectorStep:
        if self._fire is not None:
            actions = np.where(self._steps_alive < self._presses, self._fire, actions)
        obs, reward, terminated, truncated, info = self._envs.step(actions)
        if self._twin:
            self._image = self._twin.step(actions)[0]
        # Some games show no lives for a few frames before they end.
        lost = (info["lives"] < self._lives) & (info["lives"] > 0)
        self._steps_alive = np.where(lost, 0, self._steps_alive + 1)
        life_lost = lost if self._params.terminal_on_life_loss else None
        self._lives = info["lives"].copy()
        learned = np.sign(reward) if self._params.clip_reward else reward
        return VectorStep(obs, reward, terminated, truncated, None, learned, life_lost)

    def reset_where(self, which: np.ndarray) -> tuple[Any, Any]:
        self._steps_alive[which] = 0
        return self._reset(options={"reset_mask": which}), which

    def _reset(self, **how: Any) -> np.ndarray:
        obs, info = self._envs.reset(**how)
        if self._twin:
            self._image = self._twin.reset(**how)[0]
        self._lives = info["lives"].copy()
        return obs

    def draw(self) -> np.ndarray:
        return self._image[0, -1]

    def close(self) -> None:
        del self._envs, self._twin  # its threads end when it is freed


@functools.cache
def _games() -> dict[str, Held]:
    """The ROMs that one player can play, by name."""
    registry, roms = AtariEnv.imported().registration.gymnasium.registry, AtariEnv.imported(".roms")
    names = {rom.title().replace("_", ""): rom for rom in roms.get_all_rom_ids()}
    return {f"atari/{x}": Held(rom) for x, rom in names.items() if f"ALE/{x}-v5" in registry}


def _presses_of_fire(params: AtariParams) -> int:
    """A sticky action may swallow a press, and an agent that never had to fire would then wait."""
    missed = params.sticky_actions**params.frame_skip
    return next((x for x in range(1, _MOST_PRESSES) if missed**x < 1e-6), _MOST_PRESSES)
