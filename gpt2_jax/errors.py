"""What we tell the user: errors that they can fix, and notices."""

import contextlib
import sys


class UserError(Exception):
    """A problem that the user can fix. Its message names the cause and the fix."""

    exit_code = 2


class DoesNotFit(UserError):
    """The work needs more memory than there is."""

    exit_code = 3


class Diverged(UserError):
    """Updates keep being non-finite."""

    exit_code = 4


class Damaged(UserError):
    """Stored tensors are cut short, missing, or fail their checksum."""


def notice(message: str) -> None:
    """Prints to stderr, above any progress bar. A lost terminal loses only the message."""
    from tqdm import tqdm

    if sys.stderr is not None:
        with contextlib.suppress(OSError, ValueError):
            tqdm.write(message, file=sys.stderr)
            sys.stderr.flush()  # or a notebook shows it after later output on stdout
