import json
import tracemalloc

import pandas as pd
import pytest

from talweg import InputError
from talweg.tasks.records import sample_records

ROWS = [{"text": f'één, "{i}"\nb; c', "label": str(i % 2)} for i in range(40)]
WRITERS = {
    "a.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "lines.json": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "array.JSON": lambda frame, path: frame.to_json(path, orient="records", indent=2),
    "wrapped.json": lambda frame, path: path.write_text(json.dumps(wrap_rows(ROWS))),
    "columns.json": lambda frame, path: frame.to_json(path),
    "a.csv": lambda frame, path: frame.to_csv(path),
    "excel.csv": lambda frame, path: frame.rename(columns=str.title).to_csv(
        path, sep=";", index=False, encoding="utf-8-sig", lineterminator="\r\n"
    ),
    "a.tsv": lambda frame, path: frame.to_csv(path, sep="\t", index=False),
    "a.parquet": lambda frame, path: frame.to_parquet(path, row_group_size=7),
}


def wrap_rows(rows):
    return {"info": {"data": [1]}, "data": rows, "version": 2}


def read_values(path, size=100):
    return [record.values for record in sample_records(path, size).items]


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_rows_and_the_same_sample(tmp_path, name):
    for each in name, "a.jsonl":
        WRITERS[each](pd.DataFrame(ROWS), tmp_path / each)
    assert read_values(tmp_path / name) == ROWS
    assert read_values(tmp_path / name, 5) == read_values(tmp_path / "a.jsonl", 5) != ROWS[:5]
    assert sample_records(tmp_path / name, 5).total_count == 40


def test_spaces_after_the_delimiter_are_dropped_if_the_header_has_them(tmp_path):
    (tmp_path / "a.csv").write_text('label, text\n1, "a, b"\n')
    assert read_values(tmp_path / "a.csv") == [{"label": "1", "text": "a, b"}]


def test_tsv_without_quoting_keeps_its_quotes(tmp_path):
    (tmp_path / "a.tsv").write_text('text\tlabel\n"Yes," she said\t1\n"No\t0\n')
    assert [row["text"] for row in read_values(tmp_path / "a.tsv")] == ['"Yes," she said', '"No']


@pytest.mark.parametrize("name", ["a.json", "wrapped.json", "a.jsonl", "a.csv"])
def test_a_large_file_is_sampled_throughout_in_bounded_memory(tmp_path, name):
    rows = [{"id": i, "text": "x" * 4000} for i in range(5000)]
    options = {"orient": "table" if "wrapped" in name else "records", "lines": name == "a.jsonl"}
    frame, path = pd.DataFrame(rows), tmp_path / name
    frame.to_csv(path) if name == "a.csv" else frame.to_json(path, **options)
    tracemalloc.start()
    try:
        indices = [int(row["id"]) for row in read_values(path)]
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(set(indices)) == 100 and min(indices) < 500 and max(indices) > 4500
    assert peak_bytes < path.stat().st_size / 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"a": 1}\n\n{"a": }\n{"a": 2}', "line 3 is not JSON"),
        ("a.json", '[{"a": 1},\n{"a": 2}', "line 2 is not JSON"),
        ("a.json", "[]", "is empty"),
        ("a.jsonl", "3", "line 1 must be an object"),
        ("a.csv", "a,b\n1,2\n1,2,3\n", "line 3 has 3 fields"),
        ("a.csv", 'a,b\n"1,2\n', "line 2 is not valid CSV"),
        ("a.csv", "a,A\n1,2\n", "names that differ only in case"),
        ("a.csv", "a,a\n1,2\n", "repeats a column"),
        ("a.parquet", "a,b\n1,2\n", "cannot be read as Parquet"),
    ],
)
def test_a_malformed_file_raises_input_error(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        read_values(tmp_path / name)
