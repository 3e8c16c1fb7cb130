"""`export --push`, against a mock of the hub's HTTP API."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import ModelCard

from oracles import assert_close
from runs import finish, run_in_one_process
from tiny_models import load_model, make_model

STALE = ["model-00001-of-00002.safetensors", "model.safetensors.index.json", "adapter_config.json"]
EARLIER = [*STALE, "model_fp8.safetensors", "models/other.safetensors", "notes.md"]


class Hub(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server = self.server
        if self.headers["Authorization"] not in ("Bearer good", "Bearer reading"):
            self.answer({"error": "Invalid credentials"}, 401)
        elif self.path == "/api/repos/create":
            server.created = json.loads(body)
            self.answer({"url": f"{server.url}/me/sums"})
        elif "/preupload/" in self.path:
            kind = {"uploadMode": "regular", "shouldIgnore": False}
            self.answer({"files": [file | kind for file in json.loads(body)["files"]]})
        elif "/commit/" in self.path and server.is_broken:
            self.close_connection = True
        elif "/commit/" in self.path:
            lines = list(map(json.loads, body.splitlines()))
            files = [line["value"] for line in lines if line["key"] == "file"]
            server.deleted = [
                line["value"]["path"] for line in lines if line["key"] == "deletedFile"
            ]
            server.files = {file["path"]: base64.b64decode(file["content"]) for file in files}
            self.answer({"commitUrl": f"{server.url}/me/sums/commit/1", "commitOid": "1"})
        else:
            self.answer({})

    def do_GET(self):
        if "/tree/" in self.path:
            self.answer([{"type": "file", "path": path, "size": 1, "oid": "1"} for path in EARLIER])
        elif (
            self.path.endswith("/auth-check/write")
            and self.headers["Authorization"] == "Bearer good"
        ):
            self.answer({})
        else:
            self.answer({"error": "Invalid credentials"}, 401)

    def answer(self, value, status=200):
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(project):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.is_broken, server.files = False, {}
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        project.environment |= {
            "HF_ENDPOINT": server.url,
            "HF_HOME": str(project.folder / "hub"),
            "HF_TOKEN": "good",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
        }
        yield server
        server.shutdown()


def test_push_uploads_the_model_with_a_card(project, hub, baseline, tiny_model):
    stdout = project.run("export", baseline().folder, "sums", "--push", "me/sums")[0]
    assert f"pushed to {hub.url}/me/sums" in stdout
    assert hub.created.get("private") or hub.created["visibility"] == "private"
    assert hub.files == {
        file.name: file.read_bytes() for file in (project.folder / "sums").iterdir()
    }
    assert (
        hub.files["model.safetensors"]
        == (baseline().folder / "model/model.safetensors").read_bytes()
    )
    assert hub.deleted == STALE
    card = ModelCard(hub.files["README.md"].decode())
    assert "grpo" in card.data.tags and "(training_curve.png)" in card.text
    assert "optimizer.learning_rate</td><td>0.001" in card.text and "<td>spread</td>" in card.text
    assert str(tiny_model.parent) not in card.content
    assert hub.files["training_curve.png"].startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("token", "status", "message"), [("bad", 2, "refused the token"), ("good", 1, "upload failed")]
)
def test_a_failed_push_keeps_the_model_and_tells_how_to_try_again(
    project, hub, baseline, token, status, message
):
    project.environment["HF_TOKEN"] = token
    hub.is_broken = True
    stderr = project.run("export", baseline().folder, "sums", "--push", "me/sums", status=status)[1]
    assert message in stderr and "hf upload me/sums" in stderr and "Traceback" not in stderr
    assert (project.folder / "sums/model.safetensors").exists() and not hub.files


def test_an_adapter_leaves_its_base_in_the_repository(project, hub, baseline):
    project.run("export", baseline("model.lora.rank=2").folder, "sums", "--push", "me/sums")
    assert "adapter_model.safetensors" in hub.files and not hub.deleted


@pytest.mark.long
@pytest.mark.parametrize("token", ["bad", "reading"])
def test_a_trainer_learns_of_a_token_that_cannot_write_before_it_trains(
    project, hub, tiny_model, token
):
    script = f"""
from cohort import GRPOConfig, GRPOTrainer
args = GRPOConfig("out", max_steps=1, push_to_hub=True, hub_token={token!r}, bf16=False)
GRPOTrainer({str(tiny_model)!r}, lambda completions, **_: 1 / 0, args, [{{"prompt": "a"}}]).train()
"""
    assert "401" in finish(project.start("python", "-c", script), 1)[1]
    assert not (project.folder / "out/metrics.jsonl").exists()


def test_transformers_loads_a_model_that_is_written_in_shards(tmp_path, tiny_model):
    (make_model(tmp_path) / "model.safetensors").unlink()
    written = run_in_one_process(
        "probe", "shard", tiny_model / "model.safetensors", tmp_path, 20_000
    )
    assert written.returncode == 0, written.stderr
    sizes = [file.stat().st_size for file in tmp_path.glob("model-*.safetensors")]
    assert len(sizes) > 2 and max(sizes) < 22_000  # with its header
    assert_close(load_model(tmp_path).state_dict(), load_model(tiny_model).state_dict(), atol=0)
