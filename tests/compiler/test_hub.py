"""The Hub's real client, against a local server that holds one repository."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from recipec.compiler.check import check_recipe
from recipec.compiler.driver import compile_recipe
from recipec.compiler.footprint import arenas_of
from recipec.compiler.staleness import stale_parts
from recipec.schema.errors import CheckpointError
from tests.checkpoints import write_recipe
from tests.compiler.front_end import edit_json, resolved, tensors_of

COMMIT = "c0ffee" + "0" * 34


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        folder, name = self.server.folder, self.path.rpartition("/")[2]
        if "org/absent" in self.path:
            self.reply(404, error="RepoNotFound")
        elif name == "v9":
            self.reply(404, error="RevisionNotFound")
        elif self.path.startswith("/api/"):
            files = [{"rfilename": path.name} for path in folder.iterdir()]
            self.reply(200, json.dumps({"id": "org/tiny", "sha": COMMIT, "siblings": files}).encode())
        elif "org/gated" in self.path:
            self.reply(403, error="GatedRepo")
        elif wanted := self.headers["Range"]:
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            self.reply(206, (folder / name).read_bytes()[first : last + 1])
        else:
            self.server.asked.add(name)
            self.reply(200, (folder / name).read_bytes())

    do_HEAD = do_GET

    def reply(self, status, body=b"", error=""):
        self.send_response(status)
        self.send_header("X-Error-Code", error)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        """Keeps the test's output clean."""


@pytest.fixture
def hub(llama, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.folder, server.asked = llama, set()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_only_needed_files_are_downloaded_and_then_work_offline(hub, llama, monkeypatch):
    needed = {path.name for path in llama.iterdir()}
    (llama / "consolidated.safetensors").write_text("stray")
    online = tensors_of("org/tiny"), resolved("org/tiny").models[0].checkpoint.identity
    assert hub.asked == needed
    assert (online[1].source, online[1].revision) == ("org/tiny", COMMIT)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert (tensors_of("org/tiny"), resolved("org/tiny").models[0].checkpoint.identity) == online


def test_an_unknown_architecture_costs_only_its_config(hub, llama):
    edit_json(llama / "config.json", architectures=["MambaForCausalLM"])
    with pytest.raises(CheckpointError, match="MambaForCausalLM"):
        tensors_of("org/tiny")
    assert hub.asked == {"config.json"}


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"checkpoint": "org/absent"}, "neither a folder nor a model on the Hub"),
        ({"checkpoint": "org/gated"}, "is gated: accept its terms"),
        ({"checkpoint": "org/tiny", "revision": "v9"}, "has no revision v9"),
    ],
)
def test_the_hubs_refusals_are_explained(hub, tmp_path, model, message):
    with pytest.raises(CheckpointError, match=message):
        resolved(write_recipe(tmp_path / "r.yaml", model=model))


@pytest.mark.parametrize("config_cached", [False, True])
def test_weights_that_are_not_cached_need_the_hub(hub, monkeypatch, config_cached):
    if config_cached:
        resolved("org/tiny")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CheckpointError, match=r"cannot be reached \(HF_HUB_OFFLINE is set\)"):
        tensors_of("org/tiny")


def test_only_a_whole_compile_downloads_weights(hub, tmp_path, monkeypatch):
    small = ["capacities={concurrency: 1, prefill: 64}", "widths=1"]
    options = {"targets": ["cpu"], "overrides": small, "progress": False}
    checked = check_recipe("org/tiny", small, "cpu", arenas_of)
    bare = compile_recipe("org/tiny", tmp_path / "bare", weights=False, **options)
    assert "model.safetensors" not in hub.asked
    whole = compile_recipe("org/tiny", tmp_path / "whole", **options)
    assert checked.arenas == bare.manifest.arenas == whole.manifest.arenas

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "another machine"))
    hub.asked.clear()
    assert stale_parts(whole.manifest, "org/tiny", small) == stale_parts(bare.manifest, "org/tiny", small) == []
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert check_recipe("org/tiny", small, "cpu", arenas_of).arenas == checked.arenas
    assert "model.safetensors" not in hub.asked
