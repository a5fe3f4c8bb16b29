"""Tiny Transformers models with a word-level tokenizer."""

import json

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[MASK]", "[SEP]", "<start>", "<end>", "<eos>"]
WORDS = [*SPECIAL_TOKENS, "user", "assistant", "system", "think", *"abcdefgh"]
TEMPLATE = "{% for m in messages %}<start>{{ m.role }} {{ m.content }}<end> {% endfor %}"
SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 32,
    "initializer_range": 0.5,
    "pad_token_id": 0,
}


def create_tokenizer(*, adds_separator=False, template=TEMPLATE):
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    if adds_separator:
        tokenizer.post_processor = processors.TemplateProcessing(
            single="$A [SEP]", pair="$A [SEP] $B:1", special_tokens=[("[SEP]", 3)]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="[PAD]", mask_token="[MASK]", chat_template=template
    )


def create_model(kind, **settings):
    torch.manual_seed(0)
    if kind == "causal":
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **settings)).eval()
    if kind == "seq2seq":
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(vocab_size=len(WORDS), decoder_start_token_id=0, **sizes)
        return transformers.T5ForConditionalGeneration(config).eval()
    config = transformers.BertConfig(**SIZES, **settings)
    if kind == "masked":
        return transformers.BertForMaskedLM(config).eval()
    return transformers.BertForSequenceClassification(config).eval()


def save_model(directory, kind, **settings):
    (model := create_model(kind, **settings)).save_pretrained(directory)
    create_tokenizer(adds_separator=kind != "causal").save_pretrained(directory)
    return model


def encode_words(text):
    return torch.tensor([[WORDS.index(word) for word in text.split()]])


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def create_conversation(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": c} for i, c in enumerate(contents)]
