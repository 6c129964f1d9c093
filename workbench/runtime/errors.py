"""The errors that a user can mend."""


class WorkbenchError(Exception):
    """Something that the user can mend. The message names the cause and the next step."""


class BadArgument(WorkbenchError, ValueError):
    """An argument, or a file that it names, cannot be used."""


class Unsupported(WorkbenchError):
    """An optimization cannot compute this model."""


def explain(error: BaseException) -> str:
    """One line for a person: our own messages as they are, any other with its type."""
    text = " ".join(str(error).split())
    return text if isinstance(error, WorkbenchError) else f"{type(error).__name__}: {text}"
