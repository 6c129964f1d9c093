"""What the Hub's refusals become, and what never leaks."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from mock_hub import TOKEN, mock_hub

from workbench.cli import main


@pytest.mark.slow
def test_a_hub_token_is_never_printed_or_saved(bert_folder, tmp_path, monkeypatch, capsys):
    files = [tmp_path / "run.json", tmp_path / "run.html"]
    with mock_hub(monkeypatch, tmp_path / "cache") as hub:
        for name in ("acme/bert", "acme/refused"):
            hub.models[name] = {file.name: file.read_bytes() for file in Path(bert_folder).iterdir()}
        assert main(["compare", "acme/bert", "--only", "onnx", "--json", str(files[0]), "--html", str(files[1])]) == 0
        hub.refused.append("model.safetensors")
        assert [main(["compare", name]) for name in ("acme/refused", "acme/typo")] == [2, 2]
        main(["doctor"])
    assert f"Bearer {TOKEN}" in hub.credentials
    assert TOKEN not in "".join([*capsys.readouterr(), *(file.read_text(encoding="utf-8") for file in files)])


class RefusingHub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(403 if "closed" in self.path else 401)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(
    ("offline", "messages"),
    [
        (
            "0",
            {
                "a/gated": "Accept its terms",
                "a/typo": "not found on the Hub. Check the spelling",
                "a/closed": "your token or your mirror",
            },
        ),
        ("1", {"a/b": "cannot be reached"}),
    ],
)
@pytest.mark.slow
def test_the_hubs_refusals_are_one_line_each(offline, messages, tmp_path):
    program = "import sys; from workbench.cli import main; print(*(main(['check', name]) for name in sys.argv[1:]))"
    with HTTPServer(("127.0.0.1", 0), RefusingHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        command = [sys.executable, "-c", program, *messages]
        result = subprocess.run(
            command, env=os.environ | settings | {"HF_HUB_OFFLINE": offline}, capture_output=True, text=True
        )
        hub.shutdown()
    assert result.stdout.split() == ["2"] * len(messages)
    for line, message in zip(result.stderr.splitlines(), messages.values(), strict=True):
        assert message in line
