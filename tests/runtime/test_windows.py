import numpy as np

from workbench.runtime.windows import windows_of


def test_a_window_ends_in_a_pause_if_there_is_one():
    wave = np.random.default_rng(0).normal(0, 0.1, 70_000)
    assert list(windows_of(wave, 30_000, at_pauses=True)) == [(0, 30_000), (30_000, 60_000), (60_000, 70_000)]
    wave[27_000:27_500] *= 0.05
    (_, cut), (second, _), (_, last) = windows_of(wave, 30_000, at_pauses=True)
    assert 27_000 < cut == second < 27_500 and last == len(wave)
    assert next(windows_of(wave, 30_000, at_pauses=False)) == (0, 30_000)
