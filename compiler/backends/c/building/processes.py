"""Processes and folders that do not outlast this process. Saved modules get copies of these functions.

They use `posix_spawn` and no pipe for output: `subprocess` waits for its pipes to close, which they do not if another
thread forks meanwhile.
"""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Iterator


def exit_status(process: int) -> int:
    try:
        return os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])
    except ChildProcessError:  # SIGCHLD is ignored, so the status is lost
        return 0


@contextlib.contextmanager
def watched_folder(parent: str, prefix: str, suffix: str = "") -> Iterator[tuple[str, int]]:
    """A new folder and a process group, which go when the block ends or this process does, even by SIGKILL.

    The group's leader is a shell that waits on a pipe from this process.
    """
    folder, owner = os.path.join(parent, prefix + os.urandom(8).hex() + suffix), os.getpid()
    script = 'trap "" HUP INT TERM; read _; kill 0; rm -rf "$1" || { sleep 1; rm -rf "$1"; }; kill -9 0'
    reader, writer = os.pipe()
    with open(reader, "rb", buffering=0), open(writer, "wb", buffering=0) as lifeline:
        quiet = [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_WRONLY, 0) for stream in (1, 2)]
        group = os.posix_spawn(
            "/bin/sh",
            ["sh", "-c", script, "gradfuse-cleaner", folder],
            {"PATH": os.defpath + os.pathsep + os.environ.get("PATH", "")},
            file_actions=[(os.POSIX_SPAWN_DUP2, reader, 0), *quiet],
            setpgroup=0,
        )
        try:
            os.mkdir(folder, 0o700)
            yield folder, group
        finally:
            if os.getpid() == owner:
                lifeline.write(b"\n")  # closing it would not do while a forked child has a copy
                exit_status(group)


def run_in(folder: str, group: int, *commands: list[str]) -> tuple[int, str]:
    """Run commands side by side in a watched folder, and return the first failure's status and what they printed."""
    flags, running, statuses = os.O_RDWR | os.O_CREAT | os.O_TRUNC, list[int](), []
    with open(os.open(os.path.join(folder, "output"), flags, 0o600), "rb") as output:
        streams = [(os.POSIX_SPAWN_DUP2, output.fileno(), stream) for stream in (1, 2)]
        try:
            for command in commands:
                process = os.posix_spawn(
                    "/bin/sh",
                    ["sh", "-c", 'umask 077 && cd "$TMPDIR" && exec "$@"', "sh", *command],
                    {**os.environ, "TMPDIR": folder},
                    file_actions=[*streams, (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)],
                    setpgroup=group,
                    setsigmask=(),
                    setsigdef=(signal.SIGPIPE, signal.SIGTERM),
                )
                running.append(process)
            while running:
                statuses.append(exit_status(running[0]))
                del running[0]
        finally:  # some are left after Ctrl-C, say
            for process in running:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process, signal.SIGKILL)
                exit_status(process)
        output.seek(0)
        return next(filter(None, statuses), 0), output.read().decode(errors="replace")
