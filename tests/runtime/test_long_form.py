"""The way through a recording, with a scripted model in Whisper's place."""

import math
from dataclasses import replace

import pytest

from workbench.runtime.long_form import Config, cut_off_note, language_of, transcribe

END, START, EN, NN, NO_SPEECH, TIME = range(1000, 1006)
CONFIG = Config(80, 3000, 448, END, TIME, [START, None], [], 448, None, False, 1.0, NO_SPEECH, {"en": EN, "nn": NN})
SENTENCE = list(range(30))


class Scripted:
    """`hears` goes from a window's first and last second to its words, their log-probability and that of no speech."""

    def __init__(self, seconds, hears):
        self.frames, self.seconds, self._hears = 100 * seconds, seconds, hears
        self.searches, self.probes = [], 0

    def generate(self, seek, size, start, max_length):
        self.searches.append((seek / 100, (seek + size) / 100))
        words, logprob, no_speech = self._hears(*self.searches[-1])
        language = start[1] or (NN if no_speech > 0.5 else EN)
        return [START, language, TIME, *words, TIME + size // 2, END][:max_length], logprob

    def after_start(self, seek, size):
        self.probes += 1
        return {EN: math.log(1 - self._hears(seek / 100, (seek + size) / 100)[2]), NN: -20}

    def text(self, tokens):
        return "".join(chr(48 + token % 70) for token in tokens)


def after_an_opening(*opening):
    decoder = Scripted(60, lambda start, _: opening if start == 0 else (SENTENCE, -0.3, 0.01))
    return list(transcribe(decoder, CONFIG))


def test_clear_speech_costs_one_search_for_each_window():
    decoder = Scripted(70, lambda *_: (SENTENCE, -0.3, 0.01))
    windows = list(transcribe(decoder, CONFIG))
    assert decoder.searches == [(0, 30), (30, 60), (60, 70)] and not decoder.probes
    assert len(windows) == 3 and language_of(windows, CONFIG) == "en"


@pytest.mark.parametrize("opening", [([7], -2, 0.9), ([7, 8] * 99, -0.2, 0.9), ([7, 8] * 999, -0.2, 0.9)], ids=range(3))
def test_a_window_with_no_speech_is_skipped_and_its_end_is_heard_again(opening):
    windows = after_an_opening(*opening)
    assert [window.seek for window in windows] == [2500, 5500] and {window.prompt[1] for window in windows} == {EN}


@pytest.mark.parametrize("opening", [([7], -2, 0.4), ([7, 8] * 99, -0.2, 0.4), (SENTENCE, -0.5, 0.9)], ids=range(3))
def test_one_sign_alone_drops_nothing(opening):
    assert after_an_opening(*opening)[0].spans[0].tokens == opening[0]


def test_a_few_words_that_may_be_made_up_do_not_set_the_language():
    windows = after_an_opening([7, 8], -0.5, 0.9)
    assert [window.prompt[1] for window in windows] == [NN, EN] and language_of(windows, CONFIG) == "en"


def test_a_recording_with_no_speech_has_no_language_unless_one_was_given():
    assert not list(transcribe(Scripted(70, lambda *_: ([7], -2, 0.9)), CONFIG))
    assert language_of([], CONFIG) is None and language_of([], replace(CONFIG, start=[START, EN])) == "en"


def test_nothing_is_skipped_where_the_probability_of_no_speech_is_unknown():
    decoder = Scripted(10, lambda *_: ([7], -2, 0.9))
    assert list(transcribe(decoder, replace(CONFIG, no_speech=None)))
    decoder.after_start = lambda *_: dict.fromkeys(range(34), -7.0)  # as an untrained model spreads it
    assert list(transcribe(decoder, CONFIG))


def test_more_text_than_a_window_holds_is_heard_in_halves():
    def hears(start, end):
        return list(range(round(start * 20), round(end * 20))), -0.3, 0.01

    windows = list(transcribe(Scripted(40, hears), CONFIG))
    assert [word for window in windows for span in window.spans for word in span.tokens] == list(range(800))
    assert not cut_off_note(windows)
    assert "2 of 2 windows" in cut_off_note(list(transcribe(Scripted(40, hears), replace(CONFIG, max_new_tokens=9))))


def test_a_model_that_never_stops_still_gets_to_the_end():
    windows = list(transcribe(Scripted(30, lambda *_: ([7] * 999, -0.1, 0.01)), CONFIG))
    assert sum(window.size for window in windows) == 3000 and cut_off_note(windows)
