"""How much CPU time a container allows. Saved modules get copies of these functions."""

from __future__ import annotations

import contextlib
import math
import pathlib


def cgroup_folders(process: str) -> list[pathlib.Path]:
    """The folders of a process's cgroups and of their ancestors, whose limits apply too. `process` is in /proc."""
    try:
        groups, mounts = (
            pathlib.Path(process, name).read_text("utf-8", "replace").splitlines() for name in ("cgroup", "mountinfo")
        )
    except OSError:  # not Linux
        return []
    folders = []
    for mount in map(str.split, mounts):
        root, place, kind, options = mount[3], pathlib.Path(mount[4]), mount[-3], mount[-1].split(",")
        for _, controllers, path in (group.split(":", 2) for group in groups):
            in_version_1 = kind == "cgroup" and "cpu" in options and "cpu" in controllers.split(",")
            if (in_version_1 or (kind == "cgroup2" and not controllers)) and pathlib.Path(path).is_relative_to(root):
                inner = pathlib.Path(path).relative_to(root)
                folders += [place / part for part in (inner, *inner.parents)]
    return folders


def cpu_quota(process: str = "/proc/self") -> int:
    """The cores' worth of time that cgroups allow, rounded up; 0 if they set no limit."""
    limits = []
    for folder in cgroup_folders(process):
        for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
            with contextlib.suppress(OSError, ValueError):  # no limit is "max" in version 2, and -1 in version 1
                quota, period = map(int, b" ".join((folder / name).read_bytes() for name in names).split())
                limits += [math.ceil(quota / period)] if quota > 0 else []
    return min(limits, default=0)
