"""The `mbaops` command. Heavy libraries are imported only once a command runs."""

import io
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from mbaops.cli import commands
from mbaops.cli.parser import build_parser
from mbaops.errors import InputError, explain, is_out_of_memory, print_message


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit code."""
    parser = build_parser()
    arguments = parser.parse_args(argv)
    if "command" not in arguments:
        parser.print_help()
        return 2
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Only prediction keeps drafts for long. Training has a handler of its own.
    predicts = arguments.command is commands.predict
    with warnings.catch_warnings(), _exiting_on_sigterm() if predicts else nullcontext():
        warnings.showwarning = _show_warning
        # Images have a pixel limit of our own.
        warnings.filterwarnings("ignore", message=".*decompression bomb")
        try:
            code = arguments.command(arguments) or 0
            if sys.stdout:
                sys.stdout.flush()
            return code
        except BrokenPipeError:
            _drop_unwritable_output()
            return 141
        except (InputError, OSError) as error:
            _drop_unwritable_output()
            print_message("error", explain(error))
            return 1
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            advice = "; a small --tile needs less" if "tile" in arguments else ""
            cause = str(error).partition("\n")[0] or type(error).__name__
            print_message("error", f"the device ran out of memory{advice} ({cause})")
            return 1
        except KeyboardInterrupt:
            return 130


@contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """Has SIGTERM unwind the command, as Ctrl-C does, so that unfinished files are removed."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _drop_unwritable_output() -> None:
    """Python would try it again on exit, print a second error and change the exit code."""
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _show_warning(message: Warning | str, *_origin: object, **_output: object) -> None:
    print_message("warning", message)
