"""Runs a tool or a user's model in a child process, under a time limit."""

import contextlib
import math
import numbers
import os
import resource
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

DEFAULT_TIMEOUT = 60.0

_MAX_FILE_BYTES = 1 << 30  # Stops a model that prints in an endless loop from filling the disk.
_MAX_MESSAGE_BYTES = 4000


def check_timeout(timeout: object) -> float:
    if not isinstance(timeout, numbers.Real) or isinstance(timeout, bool):
        raise TypeError(f"timeout is {timeout!r}; pass a number of seconds")
    if not 0 < float(timeout) < math.inf:
        raise ValueError(f"timeout is {timeout!r}; pass a finite number of seconds above 0")
    return float(timeout)


def run(
    command: Sequence[str | Path],
    what: str,
    timeout: float,
    cwd: Path | None = None,
    output: Path = Path(os.devnull),
) -> None:
    """Raises ValueError or TimeoutError, with the child's own message, unless it succeeds.

    `what` is the subject of the error's sentence, as in "compiling mul.c". `output` gets what the
    child prints.
    """
    with tempfile.TemporaryFile() as log, output.open("wb") as printed:
        # In a session of its own, so that what it starts in turn can be stopped with it.
        child = subprocess.Popen(
            command,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=printed,
            stderr=log,
            start_new_session=True,
        )
        try:
            _limit(child.pid, timeout)
            status = child.wait(timeout)
        except subprocess.TimeoutExpired:
            raise TimeoutError(
                f"{what} did not finish in {timeout:g} s; look for an endless loop, or pass a "
                "larger timeout="
            ) from None
        finally:
            if child.returncode is None:
                os.killpg(child.pid, signal.SIGKILL)
                child.wait()
        if status != 0:
            log.seek(0)
            message = log.read(_MAX_MESSAGE_BYTES).decode(errors="replace").rstrip()
            ending = f"crashed ({signal.strsignal(-status)})" if status < 0 else "failed"
            raise ValueError(f"{what} {ending}" + (f":\n{message}" if message else ""))


def with_names(error: ValueError, names: Mapping[str, str]) -> ValueError:
    """A tool's error, with the user's names of files in place of those that the tool was given."""
    message = str(error)
    for alias, name in names.items():
        message = message.replace(alias, name)
    return ValueError(message)


def _limit(pid: int, timeout: float) -> None:
    """The limit on processor time ends a looping child even if this process is killed first."""
    limits = {
        resource.RLIMIT_CPU: math.ceil(timeout) + 2,
        resource.RLIMIT_FSIZE: _MAX_FILE_BYTES,
        resource.RLIMIT_CORE: 0,
    }
    for kind, value in limits.items():
        # The child may have ended already, or have inherited a stricter limit.
        with contextlib.suppress(OSError, ValueError):
            resource.prlimit(pid, kind, (value, value))
