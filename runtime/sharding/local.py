"""A cluster on this machine's loopback interface, for a caller who has none.

Dask's own local workers start through multiprocessing, which runs the caller's script again in each of them. These
are plain subprocesses, so a script needs no `__main__` guard.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time

from dask.system import CPU_COUNT
from distributed import Client, LocalCluster, Worker

from gradfuse.compiler.errors import GradfuseError

_HOST = "127.0.0.1"
_START_SECONDS = 120
_POLL_SECONDS = 0.1
_ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")


def serve(scheduler: str, folder: str) -> None:
    """Be a worker until standard input closes, as it does however the parent ends."""

    def watch() -> None:
        os.read(0, 1)
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)

    async def work() -> None:
        # With no limit, it never pauses to wait for memory that its shards will not give back.
        async with Worker(scheduler, host=_HOST, nthreads=1, memory_limit=0, local_directory=folder) as worker:
            await worker.finished()

    threading.Thread(target=watch, daemon=True).start()
    logging.disable(logging.WARNING)
    asyncio.run(work())


class Local:
    def __init__(self, shards: int) -> None:
        self._processes: list[subprocess.Popen[bytes]] = []
        with contextlib.ExitStack() as stack:
            self._folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="gradfuse-"))
            # Without a dashboard the scheduler still serves its health over HTTP, by default on a fixed port.
            options = {"dashboard": False, "dashboard_address": f"{_HOST}:0"}
            cluster = LocalCluster(n_workers=0, host=_HOST, dashboard_address=None, scheduler_kwargs=options)
            self._address = cluster.scheduler_address
            stack.callback(self._stop_workers)
            stack.callback(cluster.close)
            self.client = stack.enter_context(contextlib.closing(Client(cluster, set_as_default=False)))
            for _ in range(min(shards, CPU_COUNT)):
                self._processes.append(self._start_worker())
            self._wait()
            self._closing = threading.Event()
            self._supervisor = threading.Thread(target=self._supervise, daemon=True)
            self._supervisor.start()
            stack.callback(self._supervisor.join)
            stack.callback(self._closing.set)
            self._cleanup = stack.pop_all()

    def _start_worker(self) -> subprocess.Popen[bytes]:
        code = f"import sys; from {__name__} import serve; serve(*sys.argv[1:])"
        path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        return subprocess.Popen(
            [sys.executable, "-P", "-c", code, self._address, self._folder],
            stdin=subprocess.PIPE,
            env=_ONE_THREAD | dict(os.environ, PYTHONPATH=path),
            start_new_session=True,  # Ctrl-C interrupts the call, and leaves the workers
        )

    def _wait(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while len(self.client.nthreads()) < len(self._processes):
            if time.monotonic() > deadline or any(process.poll() is not None for process in self._processes):
                raise GradfuseError("a local worker did not start", "See its output above, or pass your own client.")
            time.sleep(_POLL_SECONDS)

    def _supervise(self) -> None:
        """Replace the workers that die."""
        while not self._closing.wait(_POLL_SECONDS):
            for place, process in enumerate(self._processes):
                if process.poll() is not None:
                    process.communicate()
                    self._processes[place] = self._start_worker()

    def _stop_workers(self) -> None:
        while self._processes:
            process = self._processes.pop()
            process.kill()
            process.communicate()

    def close(self) -> None:
        # The garbage collector may call this on a thread that closing waits for.
        if self.client.asynchronous or threading.current_thread() is self._supervisor:
            threading.Thread(target=self._cleanup.close).start()
        else:
            self._cleanup.close()
