"""Tiny causal models with random weights, and small files for the gpt recipe."""

import csv
import random
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer

from onward.recipes.gpt.backbone import END_OF_TEXT, learn_tokenizer

WORDS = "the film was good bad very not is it this a story king queen ends well".split()  # noqa: SIM905
TABLE_SETTINGS = {
    "classification": {"text": "a"},
    "entailment": {"text": ["a", "b"]},
    "similarity": {"text": ["a", "b"]},
    "choice": {"text": "a", "choices": ["b", "c"]},
}


def sentence(chance, most=8):
    return " ".join(chance.choices(WORDS, k=chance.randint(1, most)))


def write_text(path="text.txt", lines=200):
    chance = random.Random(0)
    Path(path).write_text("".join(f"{sentence(chance)}.\n" for _ in range(lines)))
    return Path(path)


def write_table(path="rows.csv", count=40):
    chance = random.Random(1)
    with open(path, "w", newline="") as file:
        endings = [[f"{sentence(chance)} {word}" for word in ("good", "bad")] for _ in range(count)]
        rows = [[sentence(chance), *endings[row][:: 1 - row % 2 * 2], 1 + row % 2] for row in range(count)]
        csv.writer(file).writerows([["a", "b", "c", "label"], *rows])
    return Path(path)


def make_tiny_gpt(folder, kind="gpt2", positions=32):
    learnt = Tokenizer.from_str(learn_tokenizer([" ".join(WORDS)] * 2, 300))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=learnt, eos_token=END_OF_TEXT)
    ids = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 0}
    sizes = {"n_positions": positions, "n_embd": 16, "n_layer": 3, "n_head": 2}
    newer = {
        "max_position_embeddings": positions,
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 3,
    }
    newer |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
    config = {
        "gpt2": lambda: transformers.GPT2Config(**ids, **sizes),
        "gpt1": lambda: transformers.OpenAIGPTConfig(**ids, **sizes),
        "llama": lambda: transformers.LlamaConfig(**ids, **newer),
        "cohere": lambda: transformers.CohereConfig(**ids, **newer),
        "gemma2": lambda: transformers.Gemma2Config(**ids, **newer, final_logit_softcapping=0.1),
    }[kind]()
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
