"""Cutting audio into windows, for a model that does not choose its own cuts."""

from collections.abc import Iterator

import numpy as np

WINDOW_S = 30  # attention is quadratic in the length of a clip
_STEPS, _SEARCHED = 150, 25  # in a window, and at its end. Of 30 s, the last 5 s are searched in steps of 0.2 s.


def windows_of(wave: np.ndarray, longest: int, at_pauses: bool) -> Iterator[tuple[int, int]]:
    """Each window's first sample, and the one past its last. `at_pauses` ends each where it cuts no word in two."""
    start, step = 0, longest // _STEPS
    while (end := start + longest) < len(wave):
        if at_pauses:
            power = wave[end - _SEARCHED * step : end].reshape(_SEARCHED, step).var(axis=1)[::-1]
            if back := int(np.argmax(power <= 2 * power.min())):  # the latest step that is about as quiet as any
                end -= back * step + step // 2
        yield start, end
        start = end
    yield start, len(wave)


def long_enough(wave: np.ndarray, rate: int) -> np.ndarray:
    """With silence up to a tenth of a second, since a convolution needs some samples."""
    return np.pad(wave, (0, rate // 10 - len(wave))) if len(wave) < rate // 10 else wave
