"""The errors that are shown to users as one message, without a traceback."""


class LossjumpError(Exception):
    """A failure whose message says what happened and what to do about it."""


class InputError(LossjumpError, ValueError):
    """A config, problem, data file or checkpoint that cannot be used as it is."""


class MachineError(LossjumpError):
    """A failure of the disk or the device, unrelated to the user's input."""
