"""Running a function in a new interpreter that cannot outlive this one.

multiprocessing would import the user's script again, and its children keep writing after their parent is killed.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager

import cloudpickle

from dotseg.core.errors import DotsegError
from dotseg.core.progress import configure_logging


@contextmanager
def spawn_subprocess(
    task: Callable[[], object], environment: Mapping[str, str], descriptors: Collection[int] = ()
) -> Iterator["subprocess.Popen[bytes]"]:
    """Start `task` in a child process, which is killed when the block ends or this process dies.

    Args:
        task: Is serialised with cloudpickle.
        environment: Variables to add to this process's environment.
        descriptors: File descriptors that the child inherits.
    """
    # Several progress bars would overwrite each other, so children log their progress as lines.
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "TTY_COMPATIBLE": "0", **environment}
    command = [sys.executable, "-P", "-m", __name__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=variables, pass_fds=descriptors) as process:
        assert process.stdin
        try:
            pickle.dump(cloudpickle.dumps(task), process.stdin)
            process.stdin.flush()
            yield process
        finally:
            process.kill()


def describe_exit_status(status: int) -> str:
    """Describe a non-zero `Popen.returncode` as a predicate, such as "exited with status 1"."""
    if status > 0:
        return f"exited with status {status}"
    hint = ", which usually means that memory ran out" if -status == signal.SIGKILL else ""
    return f"was killed by signal {-status} ({signal.strsignal(-status)}){hint}"


def _exit_on_parent_death() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the parent's end of the pipe closes
    os._exit(1)


def _run_child() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    configure_logging()
    serialised_task = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_on_parent_death, daemon=True).start()
    try:
        pickle.loads(serialised_task)()
    except (DotsegError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    _run_child()
