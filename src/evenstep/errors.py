"""The two ways in which a run ends early without a traceback."""


class UserError(Exception):
    """A mistake that the user can mend. The message names the cause and the fix; the exit status is 2."""


class Stopped(Exception):
    """The run stopped itself, on a signal or a fault of the machine, and can be resumed."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status
