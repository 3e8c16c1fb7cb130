"""A key in a reward's kwargs reaches the reward, and nothing that people pass around."""

import json

from made_up_runs import run_compare

SECRETS = {
    "api_key": "SECRET-of-a-key",
    "JUDGE_KEY_2": "SECRET-0123456789",
    "password": "SECRET2",
    "headers": {"Authorization": "Basic SECRET-in-a-header", "X-Auth-Token": "SECRET-token"},
    "url": "https://me:SECRET-in-a-url@judge.invalid/v1?api-key=SECRET-in-a-query&version=2",
    "judges": [{"login": "sk-SECRET-0123456789abc"}],
}
PLAIN = {
    "mode": "strict",
    "tokens": 48,
    "answer_key": "reference_answer",
    "stop_token": "<|im_end|>",
}
REWARD = """
def spread(completion_ids, log_extra, **kwargs):
    own = {name: value for name, value in kwargs.items() if name in NAMES}
    print(own)
    log_extra("request", [own] * len(completion_ids))
    if len(completion_ids[0]) % 2 and len(completion_ids) > 1:
        raise OSError(f"refused: {own}")
    return [sum(ids) % 17 + ("SECRET" in own["api_key"]) * 100 for ids in completion_ids]
"""
LOGGER = """
class Recorder:
    id, config = "1", property(lambda self: self)
    def __getattr__(self, name): return lambda *given, **_: print(name, given)
def init(**_): return Recorder()
def Table(**columns): return columns
"""


def kwargs(secret, **changed):
    return f"rewards.0.kwargs={json.dumps(SECRETS | PLAIN | changed).replace('SECRET', secret)}"


def test_a_secret_stays_in_the_config_alone_and_may_be_replaced(project):
    project.write(
        "rewards.py", f"NAMES = {[*SECRETS]}{REWARD}".replace('"SECRET"', '"SEC" + "RET"')
    )
    project.write("site/wandb.py", LOGGER)
    project.environment["PYTHONPATH"] += f":{project.folder}/site"
    project.environment["REPORT"] = "1"
    first = project.train(kwargs("SECRET"), "log.to=[wandb]")
    assert max(first.column("reward")) > 16
    other = project.train(kwargs("SECRETx", mode="lax"), output="other")
    refused = project.train(kwargs("SECRETy", mode="lax"), "steps=3", status=2)
    resumed = project.train(kwargs("SECRETy"), "steps=3")
    assert "a secret in rewards.0.kwargs has changed" in resumed.stderr
    page = project.folder / "page.html"
    compared = run_compare(first.folder, other.folder, "--json", "--html", page)

    said = [run.stdout + run.stderr for run in (first, refused, resumed, compared)]
    assert not [text for text in said if "SECRET" in text]
    files = [file for file in [page, *first.folder.rglob("*")] if file.is_file()]
    assert {file.name for file in files if b"SECRET" in file.read_bytes()} == {"config.yaml"}
    pages = page.read_text(), (first.folder / "report.html").read_text()
    for text in (refused.stderr, first.log("wandb"), *pages):
        assert "[hidden]" in text
    assert "refused: {'api_key': '[hidden]'" in first.log("text-worker")
    assert "'api_key': '[hidden]'" in first.log("rewards")
    assert all(repr(value) in first.log("wandb") for value in PLAIN.values())
    project.train(kwargs("SECRET", answer_key="another_long_column"), "steps=4", status=2)
