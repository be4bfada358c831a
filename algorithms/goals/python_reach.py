"""`Reach` as an env of Gymnasium, which Stable-Baselines3 can train on too."""

from typing import Any

import gymnasium
import numpy as np


class PythonReach(gymnasium.Env):
    def __init__(self) -> None:
        cube = gymnasium.spaces.Box(-0.5, 0.5, (3,))
        self.observation_space = gymnasium.spaces.Dict(achieved_goal=cube, desired_goal=cube)
        self.action_space = gymnasium.spaces.Box(-1, 1, (3,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.position, self.goal = self.np_random.uniform(-0.5, 0.5, (2, 3)).astype(np.float32)
        return {"achieved_goal": self.position, "desired_goal": self.goal}, {}

    def step(self, action: np.ndarray) -> Any:
        self.position = np.clip(self.position + 0.05 * action, -0.5, 0.5)
        reward = float(self.compute_reward(self.position, self.goal, {}))
        obs = {"achieved_goal": self.position, "desired_goal": self.goal}
        return obs, reward, False, False, {"is_success": reward == 0}

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> Any:
        return (np.linalg.norm(achieved_goal - desired_goal, axis=-1) < 0.05) - 1.0


gymnasium.register("Reach-v0", lambda **_: PythonReach(), max_episode_steps=50)
