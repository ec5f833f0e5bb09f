"""The `mbaops` command. Heavy libraries are imported only once a command runs."""

import io
import sys
import warnings
from collections.abc import Sequence

from mbaops.cli.parser import build_parser
from mbaops.errors import InputError, is_out_of_memory, print_message


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit code."""
    parser = build_parser()
    arguments = parser.parse_args(argv)
    if "command" not in arguments:
        parser.print_help()
        return 2
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        # Images have a pixel limit of our own.
        warnings.filterwarnings("ignore", message=".*decompression bomb")
        try:
            return arguments.command(arguments) or 0
        except BrokenPipeError:
            return 141
        except (InputError, OSError) as error:
            print_message("error", error)
            return 1
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            advice = "; a small --tile needs less" if "tile" in arguments else ""
            print_message("error", f"the device ran out of memory{advice}")
            return 1
        except KeyboardInterrupt:
            return 130


def _show_warning(message: Warning | str, *_origin: object, **_output: object) -> None:
    print_message("warning", message)
