"""The errors that a user can mend, and the checks of arguments that raise them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral, Real
from typing import Any

from workbench.runtime.errors import BadArgument as BadArgument
from workbench.runtime.errors import Unsupported as Unsupported
from workbench.runtime.errors import WorkbenchError as WorkbenchError
from workbench.runtime.errors import explain as explain

# On a thread that works for a form, the title of the field that stands for each argument.
FORM_TITLES: ContextVar[Mapping[str, str] | None] = ContextVar("FORM_TITLES", default=None)


@contextmanager
def as_bad_argument(message: Callable[[Exception], str]) -> Iterator[None]:
    """Around code that may fail in any way: its error becomes ours, with this message. Our own errors pass."""
    try:
        yield
    except WorkbenchError:
        raise
    except Exception as error:
        raise BadArgument(message(error)) from error


def wording(in_code: str, at_form: str) -> str:
    """Advice for whoever will read it: a programmer, or the person at a form."""
    return in_code if FORM_TITLES.get() is None else at_form


def named(argument: str) -> str:
    """An argument as its reader knows it."""
    return (FORM_TITLES.get() or {}).get(argument, argument)


def count_of(name: str, value: Any) -> int:
    if not (isinstance(value, Integral) and int(value) >= 1):
        raise BadArgument(f"{name} must be a whole number from 1 up, not {value!r}.")
    return int(value)


def optional_count(name: str, value: Any) -> int | None:
    return None if value is None else count_of(name, value)


def optional_share(name: str, value: Any) -> float | None:
    if not (value is None or (isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) <= 1)):
        raise BadArgument(f"{name} must be from 0 to 1, such as 0.02 for 2%, not {value!r}.")
    return None if value is None else float(value)


def flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise BadArgument(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def check_watch(watch: object) -> None:
    if not (watch is None or callable(watch)):
        raise BadArgument(f"watch must be a function, not {watch!r}.")


class Overflow(WorkbenchError):
    """In half precision, the original gives NaN or infinity."""
