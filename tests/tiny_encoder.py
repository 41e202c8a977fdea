"""A random BERT small enough to train in a test, made without the network."""

import string

import torch
from transformers import BertConfig, BertModel, BertTokenizer

MARKERS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
WORDS = ["a", "and", "bad", "film", "good", "is", "it", "not", "the", "this", "very", "was"]


def make_tiny_encoder(folder):
    """Writes the same model and tokenizer each time. Other words are spelt out; 128 tokens fit."""
    characters = string.ascii_lowercase + string.digits
    pieces = dict.fromkeys(
        [*MARKERS, *WORDS, *characters, *string.punctuation, *(f"##{c}" for c in characters)]
    )
    vocab = {piece: index for index, piece in enumerate(pieces)}
    config = BertConfig(
        vocab_size=len(vocab),
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=32,
        max_position_embeddings=128,
        initializer_range=0.2,  # at BERT's 0.02, so small a model gives all texts nearly the same logits
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        BertModel(config).save_pretrained(folder)
    BertTokenizer(vocab=vocab, model_max_length=128).save_pretrained(folder)
    return folder
