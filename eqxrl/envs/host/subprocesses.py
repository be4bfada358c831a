"""A vector env of Gymnasium with a process for each env. Only that suite imports this.

Gymnasium's `AsyncVectorEnv` loses some exceptions, and cannot be interrupted while it waits.
"""

import atexit
import contextlib
import logging
import multiprocessing
import pickle
import signal
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import psutil
from gymnasium.vector import utils
from jaxtyping import PyTree

from eqxrl.envs.host import interrupts, reaper
from eqxrl.envs.host.base import AbstractVectorEnv, Spaces, VectorStep
from eqxrl.envs.host.wrappers import SCALARS
from eqxrl.errors import InputError

_SECONDS_BETWEEN_CHECKS = 1
_SECONDS_TO_CLOSE = 20
_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}


class SubprocessVectorEnv(AbstractVectorEnv):
    """Runs each env in a subprocess, which leaves Ctrl-C and SIGTERM to its parent.

    Ctrl-C does not wait for a subprocess that has been silent for a second. One that has not closed
    after 20 seconds is killed. If the parent is killed, they have 3 seconds to close their envs.
    """

    def __init__(
        self, name: str, make: Callable[[], Any], spaces: Spaces, seeds: Sequence[int]
    ) -> None:
        self._name, self._make, self._spaces, self._seeds = name, make, spaces, seeds
        self._batched_actions = utils.batch_space(spaces.actions, len(seeds))
        self._opened_at = interrupts.now()
        self._processes: list[Any] = []
        self._pipes: list[Any] = []
        self._busy = set(range(len(seeds)))
        self._reaper = None
        # Before multiprocessing's own hook, which would wait for SIGTERM to end them.
        atexit.register(self.close)
        try:
            with _stop_signals_blocked(), utils.clear_mpi_env_vars():
                for _ in seeds:
                    self._spawn()
                self._reaper = reaper.watch(process.pid for process in self._processes)
        except BaseException:
            self.close()
            raise

    def _spawn(self) -> None:
        context = multiprocessing.get_context("spawn")  # a fork of JAX's threads may deadlock
        ours, theirs = context.Pipe()
        with theirs:
            process = context.Process(target=_serve, args=(theirs,), daemon=True)
            process.start()
        self._processes.append(process)
        self._pipes.append(ours)

    def reset(self) -> Any:
        build = utils.CloudpickleWrapper(self._make)
        for spaces in self._ask(dict.fromkeys(range(len(self._seeds)), build)):
            if spaces != self._spaces[:2]:
                raise InputError(f"env={self._name}: its copies must all have the same spaces.")
        return self._reset(dict(enumerate(self._seeds)))

    def step(self, actions: PyTree[np.ndarray]) -> VectorStep:
        each = enumerate(utils.iterate(self._batched_actions, actions))
        steps = self._ask({index: ("step", {"action": action}) for index, action in each})
        obs, reward, terminated, truncated, info = zip(*steps, strict=True)
        return VectorStep(
            self._stacked(obs), np.array(reward), np.array(terminated), np.array(truncated), info
        )

    def reset_where(self, which: np.ndarray) -> tuple[Any, Any]:
        return self._reset(dict.fromkeys(np.flatnonzero(which).tolist())), slice(None)

    def scalars(self, info: Any, index: int) -> dict[str, float]:
        return dict(info[index][SCALARS])

    def _reset(self, seeds: Mapping[int, int | None]) -> Any:
        starts = self._ask({index: ("reset", {"seed": seed}) for index, seed in seeds.items()})
        return self._stacked([obs for obs, _ in starts])

    def _stacked(self, obs: Sequence[Any]) -> Any:
        space = self._spaces.observations
        return utils.concatenate(space, obs, utils.create_empty_array(space, len(obs)))

    def _ask(self, requests: Mapping[int, Any]) -> list[Any]:
        """Send each env its request, and give their answers or raise the first of their errors."""
        self._busy.update(requests)
        try:
            for index, request in requests.items():
                self._pipes[index].send(request)
            answers = [self._answer(index) for index in requests]
        except (EOFError, ConnectionError) as error:
            raise RuntimeError(
                f"A subprocess of env={self._name} died. If it died on starting, put the "
                'script\'s work under `if __name__ == "__main__":`, since each subprocess imports '
                "the script."
            ) from error
        for answer in answers:
            if isinstance(answer, Exception):
                raise answer
        return answers

    def _answer(self, index: int) -> Any:
        while not self._pipes[index].poll(_SECONDS_BETWEEN_CHECKS):
            interrupts.raise_if_any(since=self._opened_at)
        answer = self._pipes[index].recv()
        self._busy.remove(index)
        return answer

    def close(self) -> None:
        """An idle subprocess closes its env once its pipe is closed. The others are killed."""
        atexit.unregister(self.close)
        for pipe in self._pipes:
            pipe.close()
        idle = [process for at, process in enumerate(self._processes) if at not in self._busy]
        deadline = time.monotonic() + _SECONDS_TO_CLOSE
        try:
            for process in idle:
                process.join(max(0, deadline - time.monotonic()))
            if any(process.is_alive() for process in idle):
                logging.getLogger("eqxrl").warning(
                    f"env={self._name}: a subprocess had not closed after {_SECONDS_TO_CLOSE} "
                    "seconds, and was killed."
                )
        finally:
            for process in self._processes:
                if process.is_alive():
                    reaper.kill(psutil.Process(process.pid))
                process.join()
            if self._reaper is not None:
                with self._reaper:
                    self._reaper.kill()


@contextlib.contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """A new process inherits that, so Ctrl-C cannot break into its imports."""
    if not hasattr(signal, "pthread_sigmask"):  # Windows
        yield
        return
    resource_tracker.ensure_running()  # which unblocks them, if the first spawn has to start it
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _serve(pipe: Connection) -> None:
    """A subprocess. Ctrl-C and a scheduler's SIGTERM reach it too, but its parent closes it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Not SIG_IGN, which a simulator that the env starts would inherit, and then never terminate.
    signal.signal(signal.SIGTERM, lambda *_: None)
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    with contextlib.ExitStack() as stack:
        try:
            env = stack.enter_context(contextlib.closing(pipe.recv()()))
            pipe.send((env.observation_space, env.action_space))
            while True:
                method, arguments = pipe.recv()
                pipe.send(getattr(env, method)(**arguments))
        except Exception as error:  # the env's, or else the parent has closed the pipe
            with contextlib.suppress(OSError):
                pipe.send(_portable(error))


def _portable(error: Exception) -> Exception:
    where = "".join(traceback.format_tb(error.__traceback__))
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(f"In the env's subprocess:\n{where}")
    return error
