"""Runs tasks in a child process, where a crash, a hang or a dead CUDA context costs only that child."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from typing import NamedTuple, Self, TypeVar

from mla_dispatch.cli.doctor import child
from mla_dispatch.errors import MLADispatchError

START_SECONDS = 300  # importing torch from a slow disk is not a kernel's fault
LAST_WORDS = 400  # bytes of a dead child's output
LONGEST_SECONDS = 1_000_000  # waiting counts milliseconds in 32 bits

T = TypeVar("T")


class Lost(NamedTuple):
    """In place of the answer of a task that took its process with it."""

    detail: str
    blamed: bool = True  # false where the cause lay outside the task


class Supervisor:
    """One child serves task after task, until it is lost or dismissed."""

    def __init__(self, seconds: int, option: str) -> None:
        """`option` is the flag that sets `seconds`."""
        self._seconds, self._option = min(seconds, LONGEST_SECONDS), option
        self._child: _Child | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.dismiss()

    def run(self, task: Callable[[], T]) -> T | Lost:
        if self._child is None:
            self._child = _Child(self._seconds, self._option)
            self._child.wait_until_ready()
        answer = self._child.ask(task)
        if isinstance(answer, Lost):
            self.dismiss()
        return answer

    def dismiss(self) -> None:
        if self._child:
            self._child.close()
            self._child = None


class _Child:
    def __init__(self, seconds: int, option: str) -> None:
        self._seconds, self._option = seconds, option
        self._output = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (closed with the child)
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-c",
                    f"from {child.__name__} import serve; serve({theirs.fileno()}, {seconds})",
                ],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # so that its compilers can be ended with it
            )

    def wait_until_ready(self) -> None:
        with suppress(EOFError, OSError):
            if self._connection.poll(START_SECONDS):
                self._connection.recv()
                return
        raise MLADispatchError(f"the doctor could not start its child process{self._last_words()}")

    def ask(self, task: Callable[[], T]) -> T | Lost:
        self._output.truncate(0)
        try:
            self._connection.send(task)
            if self._connection.poll(self._seconds):
                return self._connection.recv()
        except (EOFError, OSError):
            return self._cause_of_death()
        return Lost(f"no answer in {self._seconds} s (it hangs, or needs a longer {self._option})")

    def close(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # a process that is stuck in the driver may never go
            self._process.wait(5)
        self._connection.close()
        self._output.close()

    def _cause_of_death(self) -> Lost:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(self._seconds)
        status = self._process.returncode or 0
        if status == -signal.SIGKILL:
            return Lost("its process was killed from outside, perhaps for lack of memory", blamed=False)
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return Lost(f"it ended its process ({how}){self._last_words()}")

    def _last_words(self) -> str:
        self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - LAST_WORDS))
        text = " ".join(self._output.read().decode(errors="replace").split())
        return f": {text}" if text else ""
