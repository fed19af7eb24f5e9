"""The errors that are a user's to fix. Their messages name the cause, and the CLI prints them as they are."""

SHUTTING_DOWN = "The server is shutting down, and takes no new episodes."


class UwcqlError(Exception):
    """Something was refused or failed, and the message says why."""


class PolicyError(UwcqlError):
    """A policy, local or remote, gave no answer. `code` is the name of a gRPC status."""

    def __init__(self, message: str, code: str = "INVALID_ARGUMENT") -> None:
        super().__init__(message)
        self.code = code


def first_line(error: BaseException) -> str:
    """A library's error, cut to fit inside one of our messages."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300]
