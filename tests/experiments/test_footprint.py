"""Memory limits, read from copies of the files that Linux gives."""

import pytest

from eqxrl.experiments.footprint import memory_limit

V2 = "30 24 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = (
    "31 25 0:27 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
    "35 25 0:31 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
    "36 25 0:32 {top} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
)
UNLIMITED = 9223372036854771712
V1_FILE = "memory.limit_in_bytes"

MACHINES = {
    "a container, v2": (V2, "0::/", {"memory.max": 512}, 512),
    "no limit, v2": (V2, "0::/user", {"user/memory.max": "max"}, None),
    "Slurm, v2": (
        V2,
        "0::/job/step/task",
        {
            "job/memory.max": 300,
            "job/step/memory.max": 400,
            "job/step/task/memory.max": "max",
            "other/memory.max": 1,
        },
        300,
    ),
    "Slurm, v1": (
        V1.format(top="/"),
        "5:cpu,cpuacct:/other\n4:memory:/job/task\n0::/",
        {f"memory/job/{V1_FILE}": 200, f"memory/job/task/{V1_FILE}": UNLIMITED},
        200,
    ),
    "a container, v1": (V1.format(top="/pod/7"), "4:memory:/pod/7", {f"memory/{V1_FILE}": 64}, 64),
    "no limit, v1": (V1.format(top="/"), "4:memory:/", {f"memory/{V1_FILE}": UNLIMITED}, None),
}


@pytest.mark.parametrize("machine", MACHINES)
def test_the_tightest_limit_above_the_process_counts(machine, tmp_path):
    mounts, groups, limits, expected = MACHINES[machine]
    files = {f"sys/fs/cgroup/{name}": f"{limit}\n" for name, limit in limits.items()}
    for name, text in (files | {"proc/self/mountinfo": mounts, "proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory_limit(tmp_path) == expected


def test_another_system_has_no_limit(tmp_path):
    assert memory_limit(tmp_path) is None
