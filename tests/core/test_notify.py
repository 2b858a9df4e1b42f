import http.server
import json
import threading

import pytest
import requests

from mallam import notify
from mallam.config import RunConfig
from mallam.errors import UserError


@pytest.fixture
def server():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.received.append((self.path, body))
            self.send_response(server.statuses.pop(0) if server.statuses else 200)
            self.end_headers()
            self.wfile.write(b"ok" if "slack" in self.path else b'{"ok": true}')

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.received, server.statuses, server.url = [], [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def send(tmp_path, monkeypatch):
    def send(urls):
        monkeypatch.setenv("MALLAM_WEBHOOK_URL", urls)
        notify.check_urls(config := RunConfig(run_dir=tmp_path / "malay"))
        notify.notify(config, "Training is done.", {"event": "exit"})
        notify.flush()

    return send


def test_a_plain_webhook_gets_json_again_after_a_transient_fault(server, send):
    server.statuses = [503]
    send(f"{server.url}/notify/secret")
    body = {"event": "exit", "run": "malay", "text": "malay: Training is done."}
    assert server.received == [("/notify/secret", body)] * 2


def test_a_refusal_is_told_with_its_status_and_without_the_url(server, send, capsys):
    server.statuses = [403]
    send(f"{server.url}/secret")
    assert len(server.received) == 1
    assert "HTTP status 403" in (printed := capsys.readouterr().err) and "secret" not in printed
    with pytest.raises(UserError, match="MALLAM_WEBHOOK_URL") as refusal:
        send("telegramm://secret")
    assert "secret" not in str(refusal.value)


def test_slack_discord_and_telegram_each_get_their_own_form(server, send, monkeypatch, capsys):
    request = requests.Session.request

    def on_loopback(self, method, url, **options):
        return request(self, method, f"{server.url}/{url.removeprefix('https://')}", **options)

    monkeypatch.setattr(requests.Session, "request", on_loopback)
    slack, discord = "hooks.slack.com/services/T1/B2/c3", f"discord.com/api/webhooks/{'1' * 18}/{'a' * 68}"
    send(f"https://{slack} https://{discord} tgram://123456789:abcdefg_hijklmnop/42")
    bodies = {path.strip("/").partition("?")[0]: body for path, body in server.received}
    telegram = bodies["api.telegram.org/bot123456789:abcdefg_hijklmnop/sendMessage"]
    assert bodies[discord]["content"] == telegram["text"] == "malay: Training is done."
    assert "malay: Training is done." in json.dumps(bodies[slack])
    assert len(server.received) == 3 and not capsys.readouterr().err
