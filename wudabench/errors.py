"""Errors caused by invalid input, which the command line prints without a traceback."""

import traceback
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path

# Directory names that identify a file as part of an installed library.
LIBRARY_DIRECTORIES = {"site-packages", "dist-packages"}
# `format_error` skips a stack frame whose path has one of these components.
SKIPPED_PATH_COMPONENTS = {*LIBRARY_DIRECTORIES, "fake_cuda.py"}
# Prefix of the generated names under which user-supplied files are imported.
USER_MODULE_PREFIX = "wudabench_user_"
# Names of the user-supplied modules that have been imported so far.
USER_MODULES: set[str] = set()


class UserError(ValueError):
    """Invalid input. The message gives the cause and, if there is one, the fix."""


class MissingDataError(UserError):
    """A data set is absent and could not be downloaded."""


def make_unknown_name_error(category: str, name: str, valid_names: Iterable[str]) -> UserError:
    """Return an error that suggests the closest of `valid_names` to `name`, or lists them all.

    `category` says what is being named, such as "method".
    """
    choices = list(valid_names)
    close_matches = get_close_matches(name.lower(), choices, n=1)
    if close_matches:
        hint = f"did you mean {close_matches[0]!r}?"
    elif choices:
        hint = f"choose from {', '.join(choices)}"
    else:
        hint = "there are none"
    return UserError(f"unknown {category} {name!r}; {hint}")


def format_error(error: BaseException) -> str:
    """Return a summary of `error` that points at its last stack frame outside any library."""
    if isinstance(error, UserError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    non_library_frames = [
        frame for frame in frames if SKIPPED_PATH_COMPONENTS.isdisjoint(Path(frame.filename).parts)
    ]
    frame = (non_library_frames or frames)[-1]
    return f"{type(error).__name__}: {error} ({Path(frame.filename).name}:{frame.lineno})"


def format_user_traceback(error: BaseException) -> str:
    """Return the traceback of `error`, starting at its first frame in user code.

    It is empty for a `UserError`, and if no frame is in user code.
    """
    entry = error.__traceback__
    while entry and entry.tb_frame.f_globals.get("__name__", "") not in USER_MODULES:
        entry = entry.tb_next
    if not entry or isinstance(error, UserError):
        return ""
    return "".join(traceback.format_exception(type(error), error, entry, chain=False)).rstrip()
