"""Uploading audio, and listening to it."""

import tempfile
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from workbench.models.reading import AUDIO_SUFFIXES, read_inputs
from workbench.models.samples import FOLDER
from workbench.ui.parts import show, styled


class Clips(widgets.Box):
    def __init__(self) -> None:
        self.uploaded: list[Path] = []
        self._upload = widgets.FileUpload(accept=",".join(AUDIO_SUFFIXES), multiple=True, description="Upload audio")
        self._choice = styled(widgets.Dropdown(description="Listen to"), "wb-field")
        self._player = widgets.Audio(autoplay=False, loop=False)
        super().__init__([self._upload, self._choice, self._player])
        styled(self, "wb-row", "wb-bottom")
        self._upload.observe(self._keep, "value")
        self._choice.observe(self._play, "value")

    def adapt(self, takes_audio: bool, own: bool) -> None:
        show(self, takes_audio)
        show(self._upload, own)
        self._offer([] if not takes_audio else self.uploaded if own else read_inputs(FOLDER))

    @cached_property
    def _folder(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="workbench-")

    def _keep(self, change: Any) -> None:
        """An upload replaces the last one."""
        files = change.new
        if not files:
            return
        if isinstance(files, Mapping):  # ipywidgets 7
            files = [{"name": name, "content": file["content"]} for name, file in files.items()]
        else:
            self._upload.value = ()  # while it holds files, a reloaded page cannot restore the panel
        self.uploaded = [Path(self._folder.name, Path(file["name"]).name) for file in files]
        for path, file in zip(self.uploaded, files, strict=True):
            path.write_bytes(file["content"])
        self._offer(self.uploaded)

    def _offer(self, clips: list[Path]) -> None:
        self._choice.options = [(clip.name, clip) for clip in clips]
        self._choice.value = clips[0] if clips else None
        show(self._choice, clips)
        show(self._player, clips)
        self._play()

    def _play(self, _: Any = None) -> None:
        if clip := self._choice.value:
            self._player.format, self._player.value = clip.suffix[1:].lower(), clip.read_bytes()
