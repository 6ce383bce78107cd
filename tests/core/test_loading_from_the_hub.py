"""A private repository with two commits and code of its own, played by a server on this machine."""

import hashlib
import http.server
import json
import threading

import pytest

from tests.core.models import build
from tests.core.support import run_script

NAME, TOKEN = "someone/private", "hf_made_up"
PINNED, MAIN = "a" * 40, "b" * 40
CODE = """
import transformers

class Config(transformers.GPT2Config):
    model_type = "custom"
    commit = "{commit}"

class Model(transformers.GPT2LMHeadModel):
    config_class = Config
    commit = "{commit}"
"""


@pytest.fixture
def commits(tmp_path, monkeypatch):
    """The sum of each commit's embedding."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            commit = PINNED if PINNED in self.path else MAIN
            path = tmp_path / commit / self.path.rpartition("/")[2]
            data = path.read_bytes() if path.is_file() else b""
            if self.path.startswith("/api/"):
                data = b"[]" if "/tree/" in self.path else json.dumps({"id": NAME, "sha": commit}).encode()
            is_let_in = self.headers["Authorization"] == f"Bearer {TOKEN}"
            self.send_response(401 if not is_let_in else 200 if data else 404)
            headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(data).hexdigest()}
            if not (data and is_let_in):
                data, headers["X-Error-Code"] = b"", "EntryNotFound" if is_let_in else "RepoNotFound"
            for name, value in (headers | {"Content-Length": len(data)}).items():
                self.send_header(name, value)
            self.end_headers()
            return data

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    sums = {}
    for commit in (PINNED, MAIN):
        (model := build("gpt2")).save_pretrained(tmp_path / commit)
        classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
        config = model.config.to_dict() | {"model_type": "custom", "auto_map": classes, "saved_in": commit}
        (tmp_path / commit / "config.json").write_text(json.dumps(config))
        (tmp_path / commit / "own.py").write_text(CODE.format(commit=commit))
        sums[commit] = model.lm_head.weight.sum().item()
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        for name in ("HF_HOME", "HF_HUB_CACHE", "HF_MODULES_CACHE"):
            monkeypatch.setenv(name, str(tmp_path / "home" / name))
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield sums
        server.shutdown()


@pytest.mark.usefixtures("uncollected_processes")
def test_code_config_and_weights_come_from_the_commit_that_was_asked_for(commits, tmp_path):
    script = """
    folder, name, revision, token = sys.argv[1:]
    options = {"trust_remote_code": True, "token": token, "cache_dir": folder + "/cache"}
    engine, finders = offload_core.Engine(folder, "1MiB", accelerator="cpu"), list(sys.meta_path)
    with engine.init():
        torch.nn.Linear(2, 2)
    assert "transformers" not in sys.modules and sys.meta_path == finders
    with engine.init():
        from transformers import AutoModelForCausalLM

        newest = AutoModelForCausalLM.from_pretrained(name, **options)
    assert newest.lm_head.weight._handle.block.origin is not None  # read in place
    try:
        engine.from_pretrained(name, revision=revision, local_files_only=True, **options)
        sys.exit("It went to the network")
    except offload_core.LoadError:
        pinned = engine.from_pretrained(name, revision=revision, **options)
    offline = engine.from_pretrained(name, revision=revision, local_files_only=True, **options)
    models = newest, pinned, offline
    print(json.dumps([[m.commit, m.config.commit, m.config.saved_in, m.lm_head.weight.sum().item()] for m in models]))
    """
    found = run_script(script, tmp_path, NAME, PINNED, TOKEN)
    assert found == [[*[commit] * 3, pytest.approx(commits[commit])] for commit in (MAIN, PINNED, PINNED)]
    assert not list((tmp_path / "home").rglob("*.safetensors"))
