"""The script of docs/spot-vm/, with stand-ins for `mallam` and for the cloud's eviction notice."""

import http.server
import os
import subprocess
import threading
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "docs/spot-vm/run.sh"
MALLAM = """#!/usr/bin/env bash
echo "$*" >> starts
[ "$(wc -l < starts)" -gt 1 ] || exit 75
trap 'touch saved; exit 75' TERM
touch training
while true; do sleep 0.05; done
"""
NOTICES = {
    "aws": ("/latest/meta-data/spot/instance-action", "X-aws-ec2-metadata-token", None, b'{"action": "terminate"}'),
    "gcp": ("/computeMetadata/v1/instance/preempted", "Metadata-Flavor", b"FALSE", b"TRUE"),
    "azure": ("/metadata/scheduledevents", "Metadata", b'{"Events": []}', b'{"Events": [{"EventType": "Preempt"}]}'),
}


@pytest.mark.slow
@pytest.mark.parametrize("cloud", NOTICES)
def test_it_runs_again_after_status_75_and_passes_on_the_eviction_notice(tmp_path, cloud):
    path, header, calm, notice = NOTICES[cloud]

    class Metadata(http.server.BaseHTTPRequestHandler):
        def answer(self, body):
            self.send_response(200 if body else 404)
            self.end_headers()
            self.wfile.write(body or b"")

        def do_PUT(self):
            self.answer(b"token")

        def do_GET(self):
            known = self.path.startswith(path) and self.headers[header]
            self.answer(known and (notice if (tmp_path / "training").exists() else calm))

    (tmp_path / "mallam").write_text(MALLAM)
    (tmp_path / "mallam").chmod(0o755)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Metadata) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = {"CLOUD": cloud, "METADATA_URL": f"http://127.0.0.1:{server.server_port}", "PAUSE_SECONDS": "0"}
        variables["PATH"] = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
        status = subprocess.run([SCRIPT, "-c", "run.yaml"], cwd=tmp_path, env=variables, timeout=60).returncode
        server.shutdown()
    assert (status, (tmp_path / "saved").exists()) == (75, True)
    assert (tmp_path / "starts").read_text() == "run -c run.yaml\n" * 2
