"""Rows in each format, as people really save them."""

import csv
import datetime
import gzip
import io
import json
import os
import random
import subprocess
import sys

import pandas as pd
import pyarrow as pa
import pytest
from datasets import Dataset, DatasetDict

from cohort.data import json_files
from cohort.data.rows import Rows
from cohort.errors import InputError
from cohort.messages import DataOptions, DataSource

ROWS = [
    {"prompt": 'Say "é", twice;\nplease', "answer": "007"},
    {"prompt": "a\tb | c\u2028d", "answer": "1e3"},
    {"prompt": "NaN", "answer": ""},
]


def open_rows(*paths, name=None, split=None, mapping=None):
    sources = [DataSource(str(path), name, split) for path in paths]
    options = DataOptions(sources, [], mapping, "prompt", None, None, None, "{}", True, 9, None)
    return Rows(options, False, 0, lambda: "the tokenizer")


def read(*paths, **options):
    rows = open_rows(*paths, **options)
    return [rows[index] for index in range(len(rows))]


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


@pytest.fixture
def save_map(save):
    return lambda name, code: f"{save(name, code)}:f"


def as_csv(delimiter=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, ROWS[0], delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(ROWS)
    return text.getvalue()


TEXTS = {
    "rows.jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS),
    "rows.json": json.dumps(ROWS, indent=1),
    "rows.csv": as_csv(),
    "semicolons.csv": as_csv(";"),
    "rows.tsv": as_csv("\t"),
}


@pytest.mark.parametrize("name", TEXTS)
def test_any_way_of_saving_gives_the_same_rows(save, name):
    text = TEXTS[name]
    digest = open_rows(save(name, text)).digest
    for content in [
        text.rstrip("\n"),
        text.replace("\n", "\r\n").encode("utf-8-sig"),
        text.replace("\n", "\r"),
        text.encode("utf-16"),
        text.encode("utf-16-be"),
        f"\n\n{text}\n \n",
    ]:
        assert read(save(name, content)) == ROWS
        assert open_rows(save(name, content)).digest == digest
    assert read(save(name, text.replace("prompt", "Prompt"))) == ROWS
    assert read(save(f"{name}.gz", gzip.compress(text.encode()))) == ROWS
    assert open_rows(save(name, text.replace("answer", "other"))).digest != digest


@pytest.mark.parametrize("top", ["My questions, v2\n", "sep=;\n", "Questions;;\n;;\n"])
def test_a_title_above_the_header(save, save_map, top):
    assert read(save("rows.csv", top + as_csv(";"))) == ROWS
    mapping = save_map("m.py", "def f(row): return dict(prompt=row['q'])")
    rows = read(save("rows.csv", top + as_csv(";").replace("prompt", "q")), mapping=mapping)
    assert [row["prompt"] for row in rows] == [row["prompt"] for row in ROWS]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", b'{"prompt": "a"}\n\n[1]', "3: a row must be an object"),
        ("a.jsonl", b'{"prompt": null}', "1: prompt is None"),
        ("a.jsonl", b'{"prompt": [{"content": "a"}]}', "1: .*each with a role"),
        ("a.jsonl", b'{"prompt": "\xe9"}', "1: this is not UTF-8"),
        ("a.jsonl", b'{"prompt": "a"}\n' * 20_000 + b'{"pro', "20001: this line is cut short"),
        ("a.jsonl", b'{"Prompt": "a", "PROMPT": "b"}', "1: the row has no prompt"),
        ("a.jsonl", b'{"a":' + b"[" * 100_000, "1: .*not JSON"),
        ("a.jsonl", b'{"a":' + b"[" * 65 + b"]" * 65 + b"}", "1: .*at most 64 deep"),
        ("a.jsonl", b'{"prompt": "' + b"a" * (17 << 20), "1: a row may have at most 16 MiB"),
        ("a.json", b'[{"prompt": "a"},\n{"prompt": "', "2: this row is cut short"),
        ("a.json", b'[{"prompt": "a"}\n{"prompt": "b"}]', "2: .*lacks a comma"),
        ("a.json", b"[]", " has no rows"),
        ("a.csv", b"prompt,answer\none, two,3", "2: this row has 3 cells"),
        ("a.csv", b'prompt,answer\n"a\nb",1\nc', "4: this row has 1 cells"),
        ("a.csv", b'prompt,answer\na,1\n"b,2\nc,3', "3: .*stray quote"),
        ("a.csv", b"prompt,a,a\n1,2,3", "1: two columns are named a"),
        ("a.csv", b"prompt\ncaf\xe9", "2: this is not UTF-8"),
        ("a.csv", b"prompt,n\na,1\nTotal,1", "3: .*spreadsheet's total"),
        ("a.csv", b"PK\3\4", " is a workbook"),
        ("a.parquet", b"PAR1 and no more", " is cut short"),
    ],
    ids=range(20),
)
def test_a_bad_file_is_refused_with_its_line_and_cause(save, name, content, cause):
    with pytest.raises(InputError, match=f"{name}:?{cause}"):
        open_rows(save(name, content))


def test_a_json_list_is_the_same_wherever_its_chunks_end(save, monkeypatch):
    for seed in range(30):
        rng = random.Random(seed)
        monkeypatch.setattr(json_files, "_CHUNK", rng.randint(8, 60))
        rows = rng.choices(ROWS, k=rng.randint(1, 9))
        assert read(save("a.json", json.dumps(rows, indent=rng.choice([None, 2])))) == rows


def test_parquet_keeps_its_types(tmp_path):
    rows = [
        row | {"day": datetime.date(2026, 1, 2), "ids": [2**60, 1], "raw": b"\0"} for row in ROWS
    ]
    pd.DataFrame(rows * 1000).to_parquet(tmp_path / "a.parquet", row_group_size=700)
    assert read(tmp_path / "a.parquet", split="train[-4:]") == rows[-1:] + rows


@pytest.mark.long
@pytest.mark.parametrize("kind", ["parquet", "dataset"])
def test_large_rows_are_never_all_in_memory(tmp_path, kind):
    table = pa.table({"prompt": ["a"] * 640, "raw": [random.randbytes(2**16) for _ in range(640)]})
    if kind == "parquet":
        table.to_pandas().to_parquet(tmp_path / kind, row_group_size=16)
    else:
        Dataset(table).save_to_disk(tmp_path / kind)
    code = "import sys, pyarrow, test_data; test_data.open_rows(sys.argv[1]); "
    code += "print(pyarrow.default_memory_pool().max_memory())"
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([os.path.dirname(__file__), *sys.path])
    }
    peak = subprocess.check_output(
        [sys.executable, "-c", code, tmp_path / kind], env=environment, timeout=120
    )
    assert 0 < int(peak) < table.nbytes / 2


def test_saved_datasets_and_those_in_the_hubs_layout(tmp_path, save, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    dataset = Dataset.from_list(ROWS)
    dataset.select([2, 0]).save_to_disk(tmp_path / "one")
    assert read(tmp_path / "one") == [ROWS[2], ROWS[0]]
    DatasetDict(train=dataset.select([1]), test=dataset).save_to_disk(tmp_path / "both")
    assert read(tmp_path / "both") == ROWS[1:2]
    assert read(tmp_path / "both", split="test[:67%]") == ROWS[:2]
    with pytest.raises(InputError, match="no split named dev, but train, test"):
        read(tmp_path / "both", split="dev")

    (tmp_path / "repo").mkdir()
    for name, rows in {"main": ROWS, "other": ROWS[::-1]}.items():
        Dataset.from_list(rows).to_parquet(tmp_path / "repo" / f"{name}.parquet")
    configs = [{"config_name": name, "data_files": f"{name}.parquet"} for name in ("main", "other")]
    save("repo/README.md", f"---\nconfigs: {json.dumps(configs)}\n---\n")
    assert read(tmp_path / "repo", name="other", split="train[1:]") == ROWS[1::-1]


def test_several_files_join_and_a_column_that_some_lack_is_none(save, tmp_path):
    save("1.jsonl", '{"prompt": "a"}')
    save("2.jsonl", '{"prompt": "b", "n": 1}')
    assert [row["n"] for row in read(tmp_path / "*.jsonl", save("3.csv", "n,prompt\n2,c"))] == [
        None,
        1,
        "2",
    ]


def test_a_map_adds_to_the_row_gets_the_tokenizer_and_always_gives_one_result(save, save_map):
    code = "import random\ndef f(row, tokenizer): return dict(prompt=tokenizer, n=random.random())"
    rows = open_rows(save("a.jsonl", '{"q": 1}\n{"q": 2}'), mapping=save_map("chance.py", code))
    assert rows[0] == rows[0] and rows[0]["n"] != rows[1]["n"]
    assert (rows[1]["q"], rows[1]["prompt"]) == (2, "the tokenizer")
    with pytest.raises(InputError, match=r"a.jsonl:1: data.map failed on this row \(KeyError: 'x'"):
        read(save("a.jsonl", "{}"), mapping=save_map("bad.py", "def f(row): row['x']"))


def test_columns_are_filled_in_before_a_map_and_whatever_their_case(save, save_map, tmp_path):
    files = save("1.csv", "prompt,Answer\na,1"), save("2.csv", "prompt,answer,hint\nb,2,h")
    assert [row["answer"] for row in read(*files)] == ["1", "2"]
    mapping = save_map("hints.py", "def f(row): return dict(seen=row['hint'])")
    assert [row["seen"] for row in read(*files, mapping=mapping)] == [None, "h"]
    with pytest.raises(InputError, match="a folder of CSV files"):  # datasets would guess types
        read(tmp_path)


def test_spaces_after_commas_are_layout_only_if_the_header_has_them(save):
    assert read(save("a.csv", 'n, prompt\n1, "a, b"')) == [{"n": "1", "prompt": "a, b"}]
    assert read(save("a.csv", "n,prompt\n1, a")) == [{"n": "1", "prompt": " a"}]


@pytest.mark.parametrize("frame", ["{}", "[{}]"], ids=["jsonl", "json"])
def test_a_long_number_is_read_up_to_its_limit(make_task, frame):
    def rows(digits):
        return frame.format(f'{{"prompt": "a", "answer": {"1" * digits}}}').encode()

    assert make_task(rows(5000)).prompts.rows[0]["answer"] == (10**5000 - 1) // 9
    with pytest.raises(InputError, match="a number has over 100,000 digits"):
        make_task(rows(100_001))


def test_a_filter_sees_the_rows_before_the_map_and_decides_their_number(make_task):
    code = """
def reward(completions): ...
def keeps(row): return 12 % row["n"] == 0
def mapping(row): return {"prompt": f"n={row['n']}", "n": 0}
"""
    rows = make_task([{"n": n} for n in range(1, 9)], code).prompts.rows
    assert [rows[i]["prompt"] for i in range(len(rows))] == ["n=1", "n=2", "n=3", "n=4", "n=6"]
    assert rows.place(4).endswith("rows.jsonl:6")
    with pytest.raises(InputError, match=r"rows.jsonl:2: data.filter failed \(ZeroDivision"):
        make_task([{"n": 1}, {"n": 0}], code)
    with pytest.raises(InputError, match="keeps no row"):
        make_task([{"n": 5}], code)
