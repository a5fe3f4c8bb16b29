"""Parquet as pandas, Hugging Face datasets, Polars and DuckDB write it."""

import json

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from talweg import InputError
from talweg.tasks import load_task
from talweg.tasks.readers.parquet import sample_parquet_rows
from talweg.tasks.records import sample_records
from tests.tasks.tiny_models import (
    TEMPLATE,
    create_conversation,
    create_model,
    create_tokenizer,
    write_rows,
)

CLASS_NAMES = {0: "bad", 1: "fair", 2: "good"}
REVIEWS = [{"sentence": "a b c d"[: 1 + 2 * (i % 4)], "label": i % 3} for i in range(9)]
CHATS = [create_conversation("a", "b c"), create_conversation("d", "e", "f", "g h")]


def compute_loss(kind, path, **options):
    model, tokenizer = create_model(kind, id2label=CLASS_NAMES), create_tokenizer()
    return load_task(model, path, processor=tokenizer, **options).objective.value()


def create_reviews(text_type=None, label_type=None):
    table = pa.Table.from_pylist(REVIEWS)
    types = text_type or pa.string(), label_type or pa.int64()
    return table.cast(pa.schema(zip(table.column_names, types, strict=True)))


def add_class_names(table, names):
    features = {"sentence": [{"_type": "Value"}], "label": {"names": names, "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    return table.replace_schema_metadata(metadata)


FRAME = pd.DataFrame(REVIEWS)
REVIEW_TABLES = {
    "integer index": pa.table(FRAME.set_axis([3, 1, 4, 1, 5, 9, 2, 6, 5])),
    "string index": pa.table(FRAME.set_axis(list("rstuvwxyz"))),
    "index of texts": pa.table(FRAME.set_index("sentence")),
    "categorical": pa.table(FRAME.assign(label=FRAME.label.map(CLASS_NAMES)).astype("category")),
    "timestamp": pa.table(FRAME.assign(time=pd.Timestamp("2020-01-01 00:00:00.000000001"))),
    "large_string": create_reviews(pa.large_string(), pa.uint8()),
    "string_view": create_reviews(pa.string_view(), pa.float64()),
    "decimal": create_reviews(label_type=pa.decimal128(22, 1)),
    "other class names": add_class_names(create_reviews(), ["neg", "neutral", "pos"]),
    "class names in another order": add_class_names(
        pa.table(FRAME.assign(label=2 - FRAME.label)), ["good", "fair", "bad"]
    ),
}
WRITER_OPTIONS = [
    *({"compression": name} for name in ("none", "gzip", "brotli", "lz4", "zstd")),
    {"row_group_size": 2, "data_page_version": "2.0", "use_dictionary": False},
    {"version": "1.0", "store_schema": False},
]


@pytest.mark.parametrize(
    ("table", "options"),
    [pytest.param(table, {}, id=name) for name, table in REVIEW_TABLES.items()]
    + [pytest.param(create_reviews(), options, id=str(options)) for options in WRITER_OPTIONS],
)
def test_labelled_texts_give_the_loss_of_json_lines(tmp_path, table, options):
    parquet.write_table(table, tmp_path / "a.parquet", **options)
    expected = compute_loss("classifier", write_rows(tmp_path / "a.jsonl", REVIEWS))
    assert compute_loss("classifier", tmp_path / "a.parquet") == expected


MESSAGE_TYPE = pa.struct(dict.fromkeys(("content", "name", "role"), pa.large_string()))
MESSAGE_COLUMNS = {
    "structs": pa.array(CHATS),
    "large structs with an unused field": pa.array(CHATS, pa.large_list(MESSAGE_TYPE)),
    "maps": pa.array(CHATS, pa.list_(pa.map_(pa.string(), pa.string()))),
    "one list for each field": pa.array([pd.DataFrame(c).to_dict("list") for c in CHATS]),
    "JSON": pa.array(map(json.dumps, CHATS), pa.json_()),
    "list of JSON": pa.array([list(map(json.dumps, chat)) for chat in CHATS]),
}


@pytest.mark.parametrize("name", MESSAGE_COLUMNS)
def test_nested_messages_give_the_loss_of_json_lines(tmp_path, name):
    parquet.write_table(pa.table({"messages": MESSAGE_COLUMNS[name]}), tmp_path / "a.parquet")
    path = write_rows(tmp_path / "a.jsonl", [{"messages": chat} for chat in CHATS])
    assert compute_loss("causal", tmp_path / "a.parquet") == compute_loss("causal", path)


def test_a_tool_call_does_not_get_the_arguments_of_other_rows(tmp_path):
    calls = [{"role": "assistant", "tool_calls": [{"arguments": {name: 1}}]} for name in "ab"]
    rows = [{"messages": [{"role": "user", "content": "c"}, call]} for call in calls]
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    names = "{% for call in m.tool_calls %}{{ call.arguments | join(' ') }}{% endfor %}"
    template = TEMPLATE.replace("<end>", f"{names}<end>")
    expected = compute_loss(
        "causal", write_rows(tmp_path / "a.jsonl", rows), chat_template=template
    )
    assert compute_loss("causal", tmp_path / "a.parquet", chat_template=template) == expected


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pa.table({"text": ["a", None], "label": [0, 1]}), "row 2 has no value in column 'text'"),
        (pa.table({"text": ["a", "b"], "label": [0, float("nan")]}), "row 2 has no value"),
        (add_class_names(pa.table(FRAME.assign(label=-1)), ["good", "bad"]), "row 1 .* label -1"),
        (create_reviews().slice(0, 0), "is empty"),
    ],
)
def test_a_missing_value_names_its_row(tmp_path, table, message):
    parquet.write_table(table, tmp_path / "a.parquet")
    with pytest.raises(InputError, match=message):
        compute_loss("classifier", tmp_path / "a.parquet")


def test_a_truncated_file_raises_input_error(tmp_path):
    parquet.write_table(create_reviews(), path := tmp_path / "a.parquet")
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match="cannot be read as Parquet"):
        sample_records(path, 5)


@pytest.mark.parametrize("row_group_size", [500, 20_000])
def test_a_large_file_is_sampled_in_bounded_memory(tmp_path, monkeypatch, row_group_size):
    table, path = pa.table({"text": [f"{i:2000}" for i in range(20_000)]}), tmp_path / "a.parquet"
    parquet.write_table(table, path, compression="none", row_group_size=row_group_size)
    initial_bytes, allocations = pa.total_allocated_bytes(), []

    def record_allocation(value):
        allocations.append(pa.total_allocated_bytes() - initial_bytes)
        return value

    monkeypatch.setattr("talweg.tasks.readers.parquet._drop_nulls", record_allocation)
    indices = [int(row["text"]) for _, row in sample_parquet_rows(path, 100, 0).items]
    assert len(set(indices)) == 100 and min(indices) < 2000 and max(indices) > 18_000
    assert 0 < max(allocations) < path.stat().st_size / 4
