"""Listening to the audio inputs."""

from pathlib import Path

import ipywidgets as widgets

from workbench.ui.parts import offer, show, styled


class Clips(widgets.Box):
    def __init__(self) -> None:
        self._choice = styled(widgets.Dropdown(description="Listen to"), "wb-field")
        self._player = widgets.Audio(autoplay=False, loop=False)
        super().__init__([self._choice, self._player])
        styled(self, "wb-row", "wb-bottom", "wb-clips")
        self._choice.observe(self._play, "value")
        self.offer([])

    def offer(self, clips: list[Path]) -> None:
        offer(self._choice, [(clip.name, clip) for clip in dict.fromkeys(clips)])
        show(self, clips)

    def _play(self, _: object) -> None:
        if clip := self._choice.value:
            self._player.format, self._player.value = clip.suffix[1:].lower(), clip.read_bytes()
