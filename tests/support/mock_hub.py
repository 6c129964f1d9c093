"""A stand-in for the Hub on this machine: search, file lists and downloads, any of which a test can hold up."""

import hashlib
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from huggingface_hub import constants

COMMIT = "c" * 40
PATIENCE_S = 60
TOKEN = "hf_not_for_showing"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        name, _, file = url.path[1:].partition("/resolve/")
        file = file.partition("/")[2]
        hub.credentials.add(self.headers["Authorization"])
        if hub.limited(self.command, file):
            self.reply(b"", 429, {"RateLimit": f'"resolvers";r=0;t={hub.limited_for}'})
        elif file in hub.unavailable or (url.path.startswith("/api/") and "api" in hub.unavailable):
            self.reply(b"", 503)
        elif url.path == "/api/models":
            self.search(parse_qs(url.query)["search"][0])
        elif "/tree/" in url.path:
            self.reply(b"[]")
        elif url.path.startswith("/api/models/"):
            files = hub.models.get("/".join(name.split("/")[2:4]), {})
            siblings = [{"rfilename": file, "size": len(content)} for file, content in files.items()]
            self.reply(json.dumps({"id": name, "sha": COMMIT, "siblings": siblings}).encode())
        elif file not in hub.models.get(name, {}):
            cause = {"X-Error-Code": "EntryNotFound" if name in hub.models else "RepoNotFound"}
            self.reply(b"", 404, {} if hub.is_mirror else cause)
        elif self.command == "GET" and file in hub.refused:
            self.reply(b"", 403)
        else:
            hub.sent += [file] * (self.command == "GET")
            content = hub.models[name][file]
            self.reply(content, 200, {"ETag": f'"{hashlib.sha256(content).hexdigest()}"'}, hub.stall_at.get(file))

    do_HEAD = do_GET

    def search(self, query):
        hub = self.server
        hub.queries.append(query)
        if query == "slow":
            hub.stalled.set()
            hub.release.wait(PATIENCE_S)
        found = [{"id": name, "pipeline_tag": "fill-mask", "downloads": 1200} for name in hub.models if query in name]
        self.reply(*hub.search_reply or [json.dumps(found).encode()])

    def reply(self, content, status=200, headers=None, stall_at=None):
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in {"Content-Length": len(content), "X-Repo-Commit": COMMIT, **(headers or {})}.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(content[:stall_at])
                if stall_at is not None:
                    self.server.release.wait(PATIENCE_S)

    def log_message(self, *_):
        pass


@contextmanager
def mock_hub(monkeypatch, cache):
    """Its `models` maps an id to the files, by name. The Hub client talks to it, with an empty cache."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.models, hub.queries, hub.sent, hub.stall_at, hub.refused, hub.search_reply = {}, [], [], {}, [], None
        hub.stalled, hub.release, hub.cache = threading.Event(), threading.Event(), cache
        hub.credentials, hub.limited, hub.limited_for = set(), lambda method, file: False, 240
        hub.unavailable, hub.is_mirror = [], False  # files, or "api", that get a 503; a mirror's 404 names no cause
        address = f"http://127.0.0.1:{hub.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        settings = {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(cache)}
        for name, value in (settings | {"HF_HUB_OFFLINE": False}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)  # it remembers its address
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.release.set()
            hub.shutdown()
