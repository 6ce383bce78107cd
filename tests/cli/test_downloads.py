"""A model that comes from the Hub, played by a server on this machine."""

import hashlib
import http.server
import json
import os
import threading

import pytest

from offload_core._cli import downloads
from offload_core._sizes import MIB, format_size
from tests.cli.support import in_a_process

NAME, COMMIT = "someone/tiny", "a" * 40
OPTIONS = ["--prompt", "Hello", "--max-new-tokens", 3]


@pytest.fixture
def hub(llama, tmp_path):
    """Serves the files of `llama`. Those that are named in its `cut` break off half way."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = llama / self.path.rpartition("/resolve/")[2].partition("/")[2]
            data = path.read_bytes() if path.is_file() else b""
            if self.path.startswith("/api/"):
                data = b"[]" if "/tree/" in self.path else json.dumps({"id": NAME, "sha": COMMIT}).encode()
            self.send_response(200 if data else 404)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha256(data).hexdigest())
            self.send_header("Content-Length", len(data))
            if not data:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.end_headers()
            return data[: len(data) // 2] if path.name in server.cut else data

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.cut = set()
        # The Hub's client reads these once, so each test needs a process of its own.
        server.environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hub"),
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": "0",
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.usefixtures("uncollected_processes")
def test_a_log_gets_plain_lines_while_the_weights_download(offload, hub, llama):
    result = in_a_process("generate", NAME, *OPTIONS, env=hub.environment)
    assert result.stdout == offload("generate", llama, *OPTIONS).stdout, result.stderr
    size = format_size((llama / "model.safetensors").stat().st_size)
    # transformers imports torchao, which warns as it loads.
    lines = [line for line in result.stderr.splitlines() if "/torchao/" not in line and "_pytree" not in line]
    assert lines == [f"Downloading model.safetensors: {n} of {size}" for n in ("0 B", size)]


def test_a_slow_download_gets_more_lines(monkeypatch, capsys):
    monkeypatch.setattr(downloads, "_SECONDS_BETWEEN_LINES", 0)
    with downloads.DownloadLines(desc="a\x1b.bin: reconstructing file", total=3 * MIB, initial=MIB) as lines:
        lines.update(MIB)
        shown = capsys.readouterr().err
    assert shown == "".join(f"Downloading a\\x1b.bin: {n}.0 MiB of 3.0 MiB\n" for n in (1, 2))


@pytest.mark.slow
def test_a_download_that_breaks_off(hub):
    hub.cut.add("model.safetensors")
    result = in_a_process("generate", NAME, *OPTIONS, env=hub.environment)
    assert result.status == 1
    assert result.stderr.splitlines()[-1].startswith(
        f"offload: error: Cannot download model.safetensors of {NAME}"
    )
