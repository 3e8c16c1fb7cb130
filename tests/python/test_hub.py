"""Finding a model, against a stand-in for the hub on this machine."""

import http.server
import json
import threading

import pytest
from huggingface_hub import constants

from cohort.errors import InputError, ServiceError
from cohort.hub import error_of_fetch, find_model
from cohort.messages import FindModel


class FailingHub(http.server.BaseHTTPRequestHandler):
    """A repository is named after the status and the code with which the hub refuses it."""

    def do_GET(self):
        if self.path.split("?")[0].endswith(("-Behind", "-Behind/revision/main")):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"id": "org/404-Behind", "sha": "b" * 40}).encode())
            return
        status, code = next(part for part in self.path.split("/") if part[:3].isdigit()).split("-")
        self.send_response(int(status))
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def cache(tmp_path, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), FailingHub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield tmp_path
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "kind", "words"),
    [
        ("403-GatedRepo", InputError, "is gated. Accept its terms"),
        ("404-RepoNotFound", InputError, "If it is private, set HF_TOKEN"),
        ("501-Broken", ServiceError, "out of reach"),
    ],
)
def test_hub_errors_are_input_errors_or_service_errors(cache, name, kind, words):
    with pytest.raises(kind, match=words):
        find_model(FindModel(f"org/{name}", weights=False))


def test_a_broken_connection_is_a_service_error(cache):
    assert isinstance(error_of_fetch("", ConnectionResetError()), ServiceError)


def test_a_mirror_may_list_a_commit_that_it_lacks(cache):
    repository = cache / "models--org--404-Behind"
    (folder := repository / "snapshots" / ("a" * 40)).mkdir(parents=True)
    (folder / "config.json").write_text("{}")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    assert find_model(FindModel("org/404-Behind", weights=False)).folder == str(folder)


def test_revisions_and_another_base_offline(cache, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def add(name, branch, commit, file, **settings):
        repository = cache / f"models--org--{name}"
        (folder := repository / "snapshots" / (commit * 40)).mkdir(parents=True)
        (folder / file).write_text(json.dumps(settings))
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / branch).write_text(commit * 40)
        return str(folder)

    main, early = add("base", "main", "a", "config.json"), add("base", "v1", "b", "config.json")
    names = {"base_model_name_or_path": "org/base", "revision": "v1"}
    adapter = add("lora", "v2", "c", "adapter_config.json", **names)
    assert find_model(FindModel("org/base", True)).folder == main
    assert find_model(FindModel("org/base", True, "v1")).folder == early
    assert find_model(FindModel("org/base", True, commit="b" * 40)).folder == early
    found = find_model(FindModel("org/lora", True, "v2"))
    assert (found.adapter, found.folder, found.revision) == (adapter, early, "b" * 40)
    assert find_model(FindModel("org/lora", True, "v2", base="org/base")).folder == main
    with pytest.raises(InputError, match="is not an adapter"):
        find_model(FindModel("org/base", True, base="org/base"))
