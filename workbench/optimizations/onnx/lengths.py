"""A trace keeps only the branches that its example took, so a traced file is limited to the length it was probed at.

BigBird, for one, takes another branch past 704 tokens.
"""

from collections.abc import Callable
from dataclasses import replace

from workbench.data.preprocessing import longest_input
from workbench.errors import BadArgument, Unsupported
from workbench.models.loading import Subject
from workbench.models.loading.sentences import Sentences
from workbench.runtime.windows import WINDOW_S

USUAL_TOKENS = 2048  # a probe's time and memory grow with the square of its length
USUAL_SAMPLES = WINDOW_S * 16_000
SHORT_TOKENS, SHORT_SAMPLES = 200, 64_320  # where every traced file is probed


def longest_probed(subject: Subject, wanted: int | None, verify: Callable[[int], None]) -> int:
    """In tokens or samples. With no length `wanted`, one at which `verify` raises is halved until it passes."""
    is_text = subject.task.takes_text
    most = longest_input(replace(subject, sentences=Sentences())) if is_text else None
    if wanted and most and wanted > most:
        raise BadArgument(f"max_length must be at most {most} for {subject.name}, not {wanted}.")
    length = wanted or (min(USUAL_TOKENS, most) if most else USUAL_SAMPLES)
    while True:
        try:
            verify(length)
            return length
        except Unsupported as error:
            if wanted or length <= (SHORT_TOKENS if is_text else SHORT_SAMPLES):
                raise Unsupported(f"At a length of {length:,}: {error}") from error
        length //= 2
