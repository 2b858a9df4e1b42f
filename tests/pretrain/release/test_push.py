"""Against a stand-in for the Hub on loopback, through the Hub's real client."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from .runs import contents


class Hub(BaseHTTPRequestHandler):
    def answer(self):
        hub, path = self.server, self.path.partition("?")[0]
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.paths.append(path)
        status, reply = self.reply(hub, path, body)
        content = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = answer

    def reply(self, hub, path, body):
        url = f"{constants.ENDPOINT}/team/model"
        if self.headers["Authorization"] != "Bearer test-token":
            return 401, {"error": "Invalid token"}
        if path == "/api/repos/create":
            asked = json.loads(body)
            if hub.private is None:
                hub.private = asked.get("private", asked.get("visibility") == "private")
            return 200, {"url": url}
        if "/tree/" in path:
            return 200, [{"type": "file", "path": name, "size": 1, "oid": "0" * 40} for name in hub.files]
        if "/preupload/" in path:
            files = json.loads(body)["files"]
            return 200, {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]}
        if "/commit/" in path:
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    hub.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del hub.files[line["value"]["path"]]
            return 200, {"commitUrl": f"{url}/commit/{'1' * 40}", "commitOid": "1" * 40}
        if hub.private is None:
            return 404, {"error": "Repository not found"}
        return 200, {"id": "team/model", "private": hub.private}

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.paths, server.files, server.private = [], {}, None
    monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
    monkeypatch.setenv("HF_TOKEN", "test-token")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_only_push_contacts_the_hub_and_it_sends_just_the_model_in_private(run, hub, cli):
    cli("export", "-c", run.file, "--step", 20)
    assert hub.paths == []
    hub.files = {"model-00001-of-00002.safetensors": b"old", "LICENSE": b"theirs"}
    (run.dir / "model" / "notes.txt").write_text("not for the world")
    cli("export", "-c", run.file, "--push", "team/model")
    local = contents(run.dir / "model")
    sent = {name: local[name] for name in local.keys() - {"notes.txt", "manifest.json", ".card.json"}}
    assert hub.private is True
    assert hub.files == sent | {"LICENSE": b"theirs"}


def test_a_public_repository_needs_the_word(run, hub, cli):
    hub.private = False
    assert "--public" in cli("export", "-c", run.file, "--step", 20, "--push", "team/model", status=2).stderr
    assert hub.files == {} and not (run.dir / "model-step-20").exists()
    cli("export", "-c", run.file, "--push", "team/model", "--public")
    assert "model.safetensors" in hub.files


def test_a_bad_name_a_bad_token_and_no_token_are_told(run, hub, cli, monkeypatch):
    assert "owner/name" in cli("export", "-c", run.file, "--push", "model", status=2).stderr
    monkeypatch.delenv("HF_TOKEN")
    assert "HF_TOKEN" in cli("export", "-c", run.file, "--push", "team/model", status=2).stderr
    assert hub.paths == []
    monkeypatch.setenv("HF_TOKEN", "another")
    assert "does not let" in cli("export", "-c", run.file, "--push", "team/model", status=2).stderr
