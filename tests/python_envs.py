"""Toy envs of Gymnasium. Subprocesses import this, so it stays light."""

import ctypes
import multiprocessing
import os
import signal
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

LIVE = set()
FAULTS = {}
"""By the count of all steps since it was set: what to call there."""


class SimulatorError(Exception):
    def __init__(self, *, code):  # which pickle cannot rebuild
        super().__init__(f"the simulator gave up with code {code}")


def give_up():
    raise SimulatorError(code=7)


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


class Counted(gymnasium.Env):
    steps = 0

    def __init__(self):
        LIVE.add(id(self))

    def count(self):
        Counted.steps += 1
        FAULTS.pop(Counted.steps, lambda: None)()

    def close(self):
        LIVE.discard(id(self))


class Cue(Counted):
    """Four steps, each paying `prize` for the action that the sign of its cue names."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, prize=1.0, render_mode=None):
        super().__init__()
        self.prize, self.render_mode = prize, render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.cue(), {}

    def cue(self):
        self.sign = self.np_random.choice([-1.0, 1.0])
        return np.array([self.sign * self.np_random.uniform(0.5, 1)], np.float32)

    def step(self, action):
        self.count()
        self.time += 1
        reward = self.prize * self.score(action)
        info = {"last": reward, "words": "no number"} if self.time == 4 else {}
        return self.cue(), reward, False, self.time == 4, info

    def score(self, action):
        assert self.action_space.contains(action)
        return float(action == (self.sign > 0))

    def render(self):
        return np.full((4, 4, 3), 50 * self.time, np.uint8)


class Push(Cue):
    action_space = spaces.Box(-1, 1, (1,), np.float64)

    def score(self, action):
        assert self.action_space.contains(action)
        return (1 + self.sign * action) / 2  # of shape (1,)


class Clock(Counted):
    """Shows its time, in an array that every copy shares. The action 1 ends it, and 2 gives NaN."""

    observation_space = spaces.Box(0, 9, (2,))
    action_space = spaces.Discrete(5)
    shared = np.zeros(2, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.luck = 0, self.np_random.uniform()
        self.shared[:] = 0, np.nan if getattr(self, "spoilt", False) else self.luck
        self.spoilt = False
        return self.shared, {}

    def step(self, action):
        """The action 3 spoils the next start, and 4 raises."""
        self.time += 1
        self.spoilt = action == 3
        if action == 4:
            give_up()
        self.shared[:] = self.time, np.nan if action == 2 else self.luck
        info = {"stats": {"time": self.time}} | ({"won": True} if action == 1 else {})
        return self.shared, 2, action in (1, 3), self.time == 3, info


class Dying(Clock):
    def step(self, action):
        os.kill(os.getpid(), signal.SIGKILL)


class Homebound(Clock):
    def __init__(self):
        if multiprocessing.parent_process():
            raise LookupError("no licence is left")
        super().__init__()


class Echo(Counted):
    """Shows the action that it was given."""

    def __init__(self, space):
        super().__init__()
        self.action_space = self.observation_space = space

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return action, 0.0, False, False, {}


class Careless(Cue):
    """It ignores its seed, leaves its space, and calls its time limit terminal."""

    def reset(self, *, seed=None, options=None):
        return super().reset()

    def step(self, action):
        obs, reward, _, truncated, info = super().step(action)
        return 3 * obs, reward, truncated, False, info


class Stuck(Cue):
    """In a subprocess, it leaves its id in a folder and hangs in one of its methods."""

    def __init__(self, folder, method="step"):
        super().__init__()
        self.folder, self.method = Path(folder), method
        self.enter("__init__")

    def enter(self, method):
        if multiprocessing.parent_process():
            (self.folder / f"{method}-{os.getpid()}").touch()
            if method == self.method:
                ctypes.PyDLL(None).sleep(600)  # which lets no other thread of Python run

    def step(self, action):
        self.enter("step")
        return super().step(action)

    def close(self):
        self.enter("close")
        super().close()
