"""Child processes: the harness that starts them, and calling a function in one.

`call_isolated` keeps user code from affecting the caller. Whatever that code does to shared arrays,
global state or the process itself ends with the child.
"""

import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any

import torch

from wudabench.engine.devices import count_visible_gpus
from wudabench.errors import UserError, format_error, format_user_traceback

# Interval at which a parent and its child each check that the other is alive.
LIVENESS_POLL_SECONDS = 0.1
# Imported once by the fork server, because each child would take seconds to import them.
PRELOADED_MODULES = ["wudabench.sweep.worker", "torch._dynamo"]


class ChildProcessDiedError(UserError):
    """A child process exited without a result. The message gives its exit status or signal."""


class ChildProcess:
    """A running child process that sends messages to `receiver` and exits when its parent does.

    The child ignores SIGINT, so that only the parent handles Ctrl-C.

    Args:
        context: The `multiprocessing` context that starts the process.
        target: Called in the child as `target(sender, *arguments)`.
        arguments: Must be picklable, unless `context` forks.
        ignores_sigterm: Whether the child survives SIGTERM, which Slurm sends before a pre-emption.
    """

    def __init__(
        self,
        context: Any,
        target: Callable[..., None],
        arguments: tuple[Any, ...],
        ignores_sigterm: bool,
    ) -> None:
        self.receiver, sender = context.Pipe(duplex=False)
        self.process = context.Process(
            target=_run_child, args=(ignores_sigterm, target, sender, arguments)
        )
        if context.get_start_method() == "fork":
            _fork_from_new_thread(self.process)
        else:
            _start_without_main_module(self.process)
        sender.close()

    def wait_for_exit(self) -> int:
        """Return the exit status, which is negative if a signal ended the process."""
        self.process.join()
        return self.process.exitcode

    def kill(self) -> None:
        """Kill the process, if it is still running, and close the pipe."""
        self.process.kill()
        self.process.join()
        self.receiver.close()


def _fork_from_new_thread(process: Any) -> None:
    """Start `process` from a thread that has never computed anything.

    An OpenMP thread pool belongs to the thread that used it. A child of that thread would wait
    forever for the pool's threads, which a fork does not copy. Nor does the child inherit the
    caller's other thread-local state, such as `torch.no_grad`.
    """
    with warnings.catch_warnings(), ThreadPoolExecutor(1) as executor:
        warnings.filterwarnings("ignore", ".*is multi-threaded", DeprecationWarning)
        executor.submit(process.start).result()


def _start_without_main_module(process: Any) -> None:
    """Start `process` without running the caller's script again, which may have no main guard."""
    main_module = sys.modules["__main__"]
    placeholder = ModuleType("__main__")
    # multiprocessing locates the script by these two attributes. Pickling needs the others.
    vars(placeholder).update(vars(main_module), __spec__=None, __file__=None)
    sys.modules["__main__"] = placeholder
    try:
        process.start()
    finally:
        sys.modules["__main__"] = main_module


def get_start_method() -> str:
    """Return "fork" where it is safe, as a forked child need not import torch or load data.

    Forking is unsafe on macOS, after CUDA is initialised, and with the threads that autograd starts
    whenever a GPU is visible, even if it computes on the CPU.
    """
    return "fork" if sys.platform == "linux" and not count_visible_gpus() else "spawn"


def call_isolated[Result](
    function: Callable[..., Result],
    *arguments: Any,
    on_progress: Callable[[float], None] | None = None,
    can_fork: bool = True,
) -> Result:
    """Return `function(*arguments)`, computed in a child process.

    With `on_progress`, `function` gets a last argument: a callback that forwards to `on_progress`.
    With `can_fork=False`, the child inherits nothing. An exception in the child is raised here as a
    `UserError`, and its premature exit as a `ChildProcessDiedError`.
    """
    context = _get_context(can_fork)
    # If this process handles or ignores SIGTERM, the child must survive that signal too.
    ignores_sigterm = signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
    child = ChildProcess(
        context, _call_and_send, (bool(on_progress), function, arguments), ignores_sigterm
    )
    try:
        while True:
            # A process that the child started can hold the pipe open after the child has exited.
            if not child.receiver.poll(LIVENESS_POLL_SECONDS) and child.process.is_alive():
                continue
            if not child.receiver.poll():
                raise EOFError
            message_type, value = child.receiver.recv()
            if message_type == "result":
                return value
            if message_type == "error":
                raise value
            if on_progress:
                on_progress(value)
    except EOFError:
        raise ChildProcessDiedError(_describe_exit(child.wait_for_exit())) from None
    finally:
        child.kill()


def _get_context(can_fork: bool) -> Any:
    if can_fork and get_start_method() == "fork":
        return multiprocessing.get_context("fork")
    if sys.platform != "linux":
        return multiprocessing.get_context("spawn")
    multiprocessing.set_forkserver_preload(PRELOADED_MODULES)
    return multiprocessing.get_context("forkserver")


def _describe_exit(exit_code: int) -> str:
    if exit_code >= 0:
        return f"its process exited with status {exit_code}"
    description = f"its process was killed by {signal.Signals(-exit_code).name}"
    if exit_code == -signal.SIGKILL:
        description += ", which the operating system sends when it is out of memory"
    return description


def _run_child(
    ignores_sigterm: bool,
    target: Callable[..., None],
    sender: Connection,
    arguments: tuple[Any, ...],
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN if ignores_sigterm else signal.SIG_DFL)
    _exit_with_parent()
    # A forked child would inherit these from a notebook, and no result's key covers them.
    torch.set_default_dtype(torch.float32)
    if torch.backends.mkldnn.matmul.fp32_precision != "none":  # type: ignore[attr-defined]
        torch.set_float32_matmul_precision("highest")
    target(sender, *arguments)


def _exit_with_parent() -> None:
    """Start a thread that terminates this process once its parent has exited."""
    parent = multiprocessing.parent_process()
    assert parent
    original_parent_id = os.getppid()

    def watch_parent() -> None:
        # A fork server outlives the parent, and forked siblings keep the parent's pipe open.
        while os.getppid() == original_parent_id and parent.is_alive():
            time.sleep(LIVENESS_POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=watch_parent, daemon=True).start()


def _call_and_send(
    sender: Connection,
    reports_progress: bool,
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
) -> None:
    if hasattr(signal, "SIGUSR2"):  # submitit's handler would requeue the job a second time.
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    if reports_progress:
        arguments = (*arguments, lambda fraction: sender.send(("progress", fraction)))
    message: tuple[str, Any]
    try:
        message = ("result", function(*arguments))
    except Exception as error:  # Sent as text, because the exception may not be picklable.
        description = f"{format_error(error)}\n{format_user_traceback(error)}".strip()
        message = ("error", UserError(description))
    for stream in (sys.stdout, sys.stderr):  # The parent kills this process once it has a result.
        stream.flush()
    sender.send(message)
