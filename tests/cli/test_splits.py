"""--dataset-name: a folder, and the Hub as played by a server on this machine."""

import hashlib
import http.server
import json
import os
import threading
import urllib.parse
from pathlib import Path

import datasets
import pytest
from huggingface_hub import constants

from offload_core import OffloadError
from offload_core._cli.data.splits import Split, files_of
from offload_core._cli.libraries import require
from tests.cli.support import write
from tests.cli.test_data import CHAT
from tests.cli.test_formats import PAIRS, ROWS, records, save

NAME, COMMIT = "someone/sums", "a" * 40
CARD = """---
configs:
- config_name: lines
  data_files: [{split: train, path: "train-*.jsonl.gz"}, {split: held, path: held.jsonl}]
- config_name: table
  data_files: table.parquet
---
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    # Both would call other hosts.
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)
    os.mkdir("sums")
    write("sums/README.md", CARD)
    parts = {"train-0.jsonl.gz": ROWS[:2], "train-1.jsonl.gz": ROWS[2:], "held.jsonl": ROWS[:1]}
    for name, rows in {**parts, "table.parquet": ROWS}.items():
        save(f"sums/{name}", rows)
    return tmp_path / "sums"


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """Serves the folder as NAME, and lists the files that were downloaded."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            url = urllib.parse.unquote(self.path).partition("?")[0]
            files = [
                {"type": "file", "path": p.name, "size": p.stat().st_size, "oid": "0"}
                for p in folder.iterdir()
            ]
            if "/paths-info/" in url:
                asked = urllib.parse.parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
                files = [file for file in files if file["path"] in asked["paths"]]
            if url.startswith("/api/"):
                is_list = "/paths-info/" in url or url.endswith(f"/tree/{COMMIT}")
                data = json.dumps(files if is_list else {"id": NAME, "sha": COMMIT}).encode()
            else:
                path = folder / url.rpartition("/")[2]
                data = path.read_bytes() if path.is_file() else b""
                downloaded.extend([path.name] * (self.command == "GET"))
            is_found = NAME in url and data
            self.send_response(200 if is_found else 404)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha256(data).hexdigest())
            self.send_header("Content-Length", len(data))
            if not is_found:
                self.send_header("X-Error-Code", "EntryNotFound" if NAME in url else "RepoNotFound")
            self.end_headers()
            return data

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        do_POST = do_GET

        def log_message(self, *_):
            pass

    downloaded = []
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", address)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        for module in (constants, datasets.config):
            monkeypatch.setattr(module, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield downloaded
        server.shutdown()


def records_of(*split):
    return [record for path in files_of(Split(*split)) for record in records(path)]


def test_a_data_set_on_the_hub_trains_as_its_files_do(offload, llama, hub):
    common = ["finetune", llama, "--epochs", 1, "--json"]
    named = offload(
        *common, "--dataset-name", NAME, "--dataset-config", "lines", "--dataset-test-split", "held"
    )
    files = offload(*common, "--data", save("all.jsonl", ROWS), "--eval-data", "sums/held.jsonl")
    assert named.losses() == files.losses() and named.events("evaluation") == files.events("evaluation") != []
    assert "train-1.jsonl.gz" in hub and "table.parquet" not in hub and not named.stderr


def test_a_data_set_that_the_hub_does_not_give(offload, llama, hub, monkeypatch):
    offload("finetune", llama, "--dataset-name", "nobody/nothing").assert_one_message(
        "doesn't exist on the Hub"
    )
    for module in (constants, datasets.config):
        monkeypatch.setattr(module, "HF_HUB_OFFLINE", True)
    offload("finetune", llama, "--dataset-name", NAME).assert_one_message("To work offline.*hf download")


def test_folders():
    assert records_of("sums", "lines", "train") == records_of("sums", "table", "train") == PAIRS
    os.mkdir("csv")
    save("csv/train.csv", ROWS[:3]), save("csv/test.csv", ROWS[3:])
    assert records_of("csv", None, "train") + records_of("csv", None, "test") == PAIRS


def test_a_folder_is_not_taken_for_a_missing_library(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)  # as under `python -m`
    with pytest.raises(OffloadError, match="pip install sums"):
        require("sums", "This")


def test_what_datasets_has_saved():
    tools = [{"name": "add", "default": None}, {"name": "007", "more": [1, "a"]}]
    features = datasets.Features({name: datasets.List(datasets.Json()) for name in ("messages", "tools")})
    data = datasets.Dataset.from_list([{"messages": CHAT, "tools": tools}] * 2, features=features)
    data.to_parquet("d.parquet")
    data.save_to_disk("one", num_shards=2)
    datasets.DatasetDict(held=data).save_to_disk("several")
    expected = [(CHAT, tools)] * 2
    assert records("d.parquet") == records_of("one", None, "train") == expected
    assert records_of("several", None, "held") == expected


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        (["sums"], "Config name is missing.*lines.*table"),
        (
            ["sums", "--dataset-config", "lines", "--dataset-train-split", "all"],
            "no split 'all'. It has train, held",
        ),
        (["sums/held.jsonl"], "is a file. Give it to --data"),
        (["json"], "the name of a format"),
        (["empty"], "Cannot read the data set empty"),
        (["bad"], r"bad/train.jsonl, line 2: "),
    ],
)
def test_a_folder_that_cannot_be_used(offload, llama, options, pattern):
    os.mkdir("empty"), os.mkdir("bad")
    Path("bad/train.jsonl").write_text('{"text": "a"}\n{"text": 5}')
    offload("finetune", llama, "--dataset-name", *options).assert_one_message(pattern)
