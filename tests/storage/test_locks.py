"""One job at a time has a folder, even on a file system that has no locks."""

import errno
import fcntl
import os
import re
import socket
import time

import pytest

import eqxrl
from eqxrl.storage import locks
from tests.helpers import SMALL_AGENTS
from tests.toy_envs import Match


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524])
def _no_flock(request, monkeypatch):
    def refuse(*_):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1.5)


def run(out, **options):
    agent = SMALL_AGENTS["dqn"](Match(), total_timesteps=800)
    return eqxrl.run(agent, out=out, eval_episodes=0, resume=True, **options)


without_flock = pytest.mark.parametrize("_no_flock", [errno.ENOSYS], indirect=True)


@pytest.mark.usefixtures("_no_flock")
def test_two_jobs_cannot_share_a_folder_on_a_file_system_without_locks(tmp_path):
    def start_another(chunk):
        with pytest.raises(eqxrl.InputError, match="another process is using it"):
            run(tmp_path)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, callback=start_another)
    assert run(tmp_path)[0, 0].steps[-1] == 800


@without_flock
@pytest.mark.usefixtures("_no_flock")
def test_a_job_that_was_killed_on_another_machine_gives_way(tmp_path):
    lock = locks.FolderLock(tmp_path)
    lease = (tmp_path / ".lease").read_text()
    lock.close()
    elsewhere = re.sub(re.escape(socket.gethostname()), "elsewhere", lease)
    assert elsewhere != lease
    (tmp_path / ".lease").write_text(elsewhere)
    assert run(tmp_path)[0, 0].steps[-1] == 800


@without_flock
@pytest.mark.usefixtures("_no_flock")
def test_a_job_whose_folder_was_taken_over_writes_no_more(tmp_path):
    others = []

    def take_over(chunk):
        if not others:  # as another job does while this one is suspended
            (tmp_path / ".lease").unlink()
            others.append(locks.FolderLock(tmp_path))
            time.sleep(locks.LEASE_SECONDS)

    with pytest.raises(eqxrl.InputError, match="another process is using it"):
        run(tmp_path, callback=take_over)
    others[0].close()
    assert not (tmp_path / "summary.json").exists()
