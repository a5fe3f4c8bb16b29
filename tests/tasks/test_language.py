import json

import pytest
import torch
import torch.nn.functional as F

from talweg import Hessian, InputError, Objective
from talweg.tasks import load_task
from tests.tasks.tiny_models import (
    TEMPLATE,
    WORDS,
    create_conversation,
    create_model,
    create_tokenizer,
    encode_words,
    write_rows,
)

CONVERSATION = create_conversation("a b", "a", "c", "d e")
NAMES = {"id2label": {0: "bad", 1: "fair", 2: "good"}}


@pytest.fixture
def load_rows(tmp_path):
    def load(kind, rows, settings=None, template=TEMPLATE, **options):
        tokenizer = create_tokenizer(adds_separator=kind != "causal", template=template)
        path = write_rows(tmp_path / "data.jsonl", rows)
        return load_task(create_model(kind, **settings or {}), path, processor=tokenizer, **options)

    return load


def get_scored_words(task):
    labels = torch.cat([batch["labels"].flatten() for batch in task.objective.batches])
    return " ".join(WORDS[label] for label in labels if label >= 0)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (TEMPLATE, "a <end> d e <end>"),
        (TEMPLATE + "<eos>", "a <end> d e <end>"),
        (TEMPLATE.replace("{{ m.content", "{{ 'think ' * loop.last }}{{ m.content"), None),
        (TEMPLATE.replace("<end>", ""), "a d e"),
        (
            "{% for m in messages %}<start>{{ m.role }} {% if m.role == 'assistant' %}"
            "{% generation %}think {{ m.content }}{% endgeneration %}"
            "{% else %}{{ m.content }}{% endif %}<end> {% endfor %}",
            "think a <end> think d e <end>",
        ),
    ],
    ids=["plain", "final eos", "last turn differs", "no terminator", "generation tags"],
)
def test_only_assistant_tokens_and_their_terminator_are_scored(load_rows, template, expected):
    task = load_rows("causal", [{"messages": CONVERSATION}], template=None, chat_template=template)
    assert get_scored_words(task) == (expected or "a <end> d e <end>")


def test_skipping_the_prompts_logits_leaves_the_loss_and_its_hessian_unchanged(load_rows):
    turns = [("a b c", "d"), ("a b c d e", "f g"), ("h h h h", "a", "b", "c d")]
    objective = load_rows(
        "causal", [{"messages": create_conversation(*t)} for t in turns]
    ).objective
    (batch,) = objective.batches
    skipped_count = batch["input_ids"].shape[1] - batch["labels"].shape[1]
    assert skipped_count == len(encode_words("<start> user a b c <end> <start>")[0])
    labels = F.pad(batch["labels"], (skipped_count, 0), value=-100)
    actual, expected = (
        Hessian(objective),
        Hessian(Objective(objective.model, [batch | {"labels": labels}])),
    )
    vector = torch.randn(actual.shape[0])
    assert actual.loss() == pytest.approx(expected.loss())
    torch.testing.assert_close(actual @ vector, expected @ vector, rtol=1e-3, atol=1e-3)


def test_a_completion_that_is_a_json_list_is_text(load_rows):
    task = load_rows("causal", [{"prompt": "a", "completion": '[{"from": "Lima"}]'}])
    assert get_scored_words(task) == "[UNK] [UNK] <end>"


SHAREGPT = [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b c"}]
PARTS = [{"role": "assistant", "content": [{"type": "text", "text": "b c"}], "name": None}]


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": SHAREGPT},
        {"messages": json.dumps(create_conversation("a", "b c")), "prompt": "a"},
        {"messages": repr(create_conversation("a", "b c"))},
        {"id": 7, "dialogue": create_conversation("a", "b c")},
        {"prompt": "a", "completion": "b c"},
        {"prompt": create_conversation("a", "h", "a"), "completion": PARTS},
    ],
)
def test_conversation_layouts(load_rows, row):
    assert get_scored_words(load_rows("causal", [row])) == "b c <end>"


def test_truncation_is_counted_and_unscored_examples_are_skipped(load_rows):
    contents = [("a", "b"), ("a", "b c d e"), ("a " * 9, "b")]
    rows = [{"messages": create_conversation(*pair)} for pair in contents]
    task = load_rows("causal", rows, max_length=8)
    assert get_scored_words(task) == "b <end> b c"
    assert str(task.summary).splitlines()[1:] == [
        "Columns: messages",
        "Examples: 2 (1 skipped: no token to score)",
        "Scored tokens: 4",
        "Truncated: 2 (at 8 tokens)",
    ]


def test_text_is_batched_by_length_and_scored_on_all_tokens(load_rows):
    texts = [" ".join("abcdefgh"[(i + j) % 8] for j in range(2 + i * 7 % 30)) for i in range(90)]
    task = load_rows("causal", [{"id": i, "text": text} for i, text in enumerate(texts)])
    model, sequences = task.objective.model, list(map(encode_words, texts))
    losses = [
        F.cross_entropy(model(s).logits[0, :-1], s[0, 1:], reduction="none") for s in sequences
    ]
    assert task.objective.value() == pytest.approx(torch.cat(losses).mean().item(), rel=1e-5)
    assert task.summary.scored_token_count == len(torch.cat(losses))
    lengths = torch.cat([batch["attention_mask"].sum(1) for batch in task.objective.batches])
    assert len(task.objective.batches) > 1 and lengths.tolist() == sorted(lengths.tolist())


def test_a_plain_file_is_cut_into_windows_and_sampled(tmp_path):
    (path := tmp_path / "a.txt").write_text("a b c d\n" * 25)
    task = load_task(create_model("causal"), path, processor=create_tokenizer())
    assert (task.summary.example_count, task.summary.scored_token_count) == (4, 96)
    task = load_task(create_model("causal"), path, processor=create_tokenizer(), sample_size=2)
    assert (task.summary.example_count, task.summary.total_count) == (2, 4)


def test_a_masked_model_is_scored_on_fixed_masks(load_rows):
    first, second = (load_rows("masked", [{"text": "a b c d " * 5}] * 3) for _ in range(2))
    (batch,) = first.objective.batches
    is_masked = batch["input_ids"] == WORDS.index("[MASK]")
    assert torch.equal(is_masked, batch["labels"] >= 0) and is_masked.sum(1).tolist() == [3] * 3
    assert first.objective.value() == second.objective.value()


@pytest.mark.parametrize(
    ("settings", "labels", "expected"),
    [
        (NAMES, ["good", " Bad"], [2, 0]),
        (NAMES, [2, "0.0"], [2, 0]),
        ({"id2label": {0: "1", 1: "2", 2: "3"}}, [1, "2"], [0, 1]),
        ({}, [True, "False"], [1, 0]),
        ({"num_labels": 1}, [2, "0.5"], [2.0, 0.5]),
    ],
)
def test_labels_as_names_or_numbers(load_rows, settings, labels, expected):
    rows = [{"idx": 7, "hypothesis": "c", "premise": "a b", "label": label} for label in labels]
    task = load_rows("classifier", rows, settings)
    inputs = encode_words("a b [SEP] c").expand(2, -1)
    output = task.objective.model(inputs, labels=torch.tensor(expected))
    assert task.objective.value() == pytest.approx(output.loss.item())
    assert (task.metric is None) == (settings == {"num_labels": 1})


def test_metadata_beside_a_text_column_is_ignored(load_rows):
    task = load_rows("classifier", [{"source": "web", "Text": "a", "label": 1, "score": 0.5}])
    assert task.summary.columns == ("text", "label")


@pytest.mark.parametrize(
    ("kind", "rows", "options", "message"),
    [
        ("causal", [{"text": "a", "messages": CONVERSATION}], {}, "ambiguous. Pass --columns"),
        ("causal", [{"text": "a b"}, {"id": 2}], {}, "line 2 has no value in column 'text'"),
        ("causal", [{"text": "a b"}], {"columns": "body"}, "and not 'body'"),
        ("causal", [{"text": "a b"}], {"max_length": 99}, "has 32 positions"),
        ("causal", [{"messages": CONVERSATION}], {"template": None}, "--chat-template FILE"),
        ("causal", [{"messages": CONVERSATION}], {"max_length": 3}, "Raise --max-length"),
        (
            "causal",
            [{"messages": CONVERSATION[:n]} for n in (2, 1)],
            {},
            "line 2 has no assistant turn",
        ),
        ("causal", [{"messages": "hello"}], {}, "line 1: column 'messages' must be a JSON list"),
        (
            "causal",
            [
                {
                    "prompt": "[{'role': 'user', 'content': 'a'}\n {'role': 'user'}]",
                    "completion": "a",
                }
            ],
            {},
            "column 'prompt' must be a JSON list",
        ),
        ("seq2seq", [{"translation": {"en": "a", "de": "b"}}], {}, "columns 'en', 'de'"),
        ("classifier", [{"title": "a", "body": "b", "label": 0}], {}, "--columns TEXT,LABEL"),
        ("classifier", [{"text": "a", "label": "best"}], {"settings": NAMES}, "line 1 .*'best'"),
        ("classifier", [{"text": "a", "label": n} for n in (0, -1)], {}, "line 2 .* label -1"),
        ("seq2seq", [{"en": "a", "de": "b"}], {}, "--columns SOURCE,TARGET"),
    ],
)
def test_bad_data_names_the_row_or_the_option(load_rows, kind, rows, options, message):
    with pytest.raises(InputError, match=message):
        load_rows(kind, rows, **options)
