"""The error that commands print without a traceback."""


class InputError(ValueError):
    """A file, folder or option that the user gave cannot be used; the message says why."""
