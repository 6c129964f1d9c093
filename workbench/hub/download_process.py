"""The process behind download.py: `download_process.py MODEL FILE...`. It imports the Hub client and nothing of ours.

It prints its news as lines of JSON, and stops when its input is closed, as it also is when the notebook's kernel dies.
"""

import _thread
import json
import os
import signal
import sys
import threading
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download
from huggingface_hub.utils import get_session
from tqdm import tqdm


def _report(**news: object) -> None:
    os.write(sys.stdout.fileno(), f"{json.dumps(news)}\n".encode())  # in one piece, whichever thread reports


def _interrupt_when_input_ends() -> None:
    os.read(sys.stdin.fileno(), 1)
    if sys.platform == "win32":
        _thread.interrupt_main()
    else:  # a real signal also wakes a read that is waiting
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


def _end_at_a_rate_limit(response: Any) -> None:
    """The client would sleep through it, with the bar standing still."""
    if response.status_code == 429:
        _report(limited=response.headers.get("Retry-After") or response.headers.get("RateLimit", ""))
        raise SystemExit(1)


def _fetch(name: str, file: str, before: int) -> int:
    """Returns the file's size."""
    furthest = 0

    class Bar(tqdm):
        """Xet has one bar for bytes received and one for bytes written, and either may lead."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"mininterval": 0, "miniters": 1})  # so a stall shows where it is

        def display(self, *_: Any, **__: Any) -> bool:
            nonlocal furthest
            furthest = max(furthest, int(self.n))
            _report(done=before + furthest)
            return True

    return Path(hf_hub_download(name, file, tqdm_class=Bar)).stat().st_size


def main(name: str, *files: str) -> int:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # an idle kernel ignores it, and children inherit that
    threading.Thread(target=_interrupt_when_input_ends, daemon=True).start()
    get_session().event_hooks["response"].append(_end_at_a_rate_limit)
    done = 0
    try:
        for file in files:
            done += _fetch(name, file, done)
            _report(done=done)
    except errors.HfHubHTTPError as error:  # the messages quote signed addresses, so none is passed on
        _report(error=f"the Hub answered {error.response.status_code}")
    except Exception as error:
        _report(error=getattr(error, "strerror", None) or type(error).__name__)
    else:
        return 0
    return 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
