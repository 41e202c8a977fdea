"""The translate recipe beside a Marian model of the same size in transformers, on Multi30k, both in bf16.

Marian trains under the Trainer with length groups, a fused AdamW and the same mean number of sentences to a
batch. To search, both have random weights and get the same batches, and every translation is made 14 tokens
long, the test set's mean, so that the work is equal.
"""

import tempfile
from functools import partial
from typing import Any

import torch
from measuring import EXAMPLES, device, in_turn, now, print_table, timing_steps

from onward.trainer.config.train_config import config_from_command

ROUNDS, BEAM, LENGTH, SEARCH_BATCH, SEARCHED = 3, 5, 14, 64, 512
STEPS = 40 if device() == "cpu" else 300
CONFIG = str(EXAMPLES / "translate.yaml")


def marian(task: Any) -> Any:
    import transformers

    from onward.recipes.translate.vocabulary import END, PAD

    sizes = {"layers": None, "attention_heads": task.heads, "ffn_dim": task.feed_forward}
    config = transformers.MarianConfig(
        **{
            f"{side}_{key}": size or getattr(task, f"{side}_layers")
            for side in ("encoder", "decoder")
            for key, size in sizes.items()
        },
        vocab_size=len(task._languages.source),
        decoder_vocab_size=len(task._languages.target),
        share_encoder_decoder_embeddings=False,
        d_model=task.width,
        dropout=task.dropout,
        activation_function="relu",
        scale_embedding=True,
        max_position_embeddings=256,
        pad_token_id=PAD,
        eos_token_id=END,
        forced_eos_token_id=END,
        decoder_start_token_id=END,
    )
    return transformers.MarianMTModel(config).to(device())


def train_onward(**settings: Any) -> float:
    import onward
    from onward.recipes.translate import Translate

    tokens, counts = [], Translate.counts
    Translate.counts = lambda self, batch: (tokens.append(len(batch.target.ids)), counts(self, batch))[1]
    given = {"task.valid": None, "task.test": None, "eval.best": "loss", "precision": "bf16", **settings}
    with tempfile.TemporaryDirectory() as folder, timing_steps(2, STEPS) as times:
        onward.train(CONFIG, dir=folder, steps=STEPS, **given)
    Translate.counts = counts
    return sum(tokens[2:STEPS]) / (times[1] - times[0])


def train_marian() -> float:
    import transformers

    from onward.data.plan import Batching, Plan, Position
    from onward.recipes.translate.vocabulary import END, PAD

    job, tokens = config_from_command(CONFIG, []), []
    pairs = job.task.data("train")
    batches = Plan(pairs, Batching(None, job.settings.max_tokens, lengths=pairs.lengths), 0).last_step(
        Position(), 1, None
    )
    rows = [
        {"input_ids": [*pair.source.tolist(), END], "labels": [*pair.target.tolist(), END]} for pair in pairs
    ]

    def collate(examples: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
        def padded(name: str, value: int) -> torch.Tensor:
            return torch.nn.utils.rnn.pad_sequence(
                [torch.tensor(each[name]) for each in examples], True, value
            )

        ids, labels = padded("input_ids", PAD), padded("labels", -100)
        previous = torch.nn.functional.pad(labels[:, :-1].clamp(min=PAD), (1, 0), value=END)
        tokens.append(int((labels >= 0).sum()))
        return {
            "input_ids": ids,
            "attention_mask": ids != PAD,
            "labels": labels,
            "decoder_input_ids": previous,
        }

    with tempfile.TemporaryDirectory() as folder, timing_steps(2, STEPS) as times:
        arguments = transformers.Seq2SeqTrainingArguments(
            folder,
            max_steps=STEPS,
            per_device_train_batch_size=round(len(pairs) / batches),
            label_smoothing_factor=job.task.label_smoothing,
            train_sampling_strategy="group_by_length",
            optim="adamw_torch_fused",
            bf16=True,
            use_cpu=device() == "cpu",
            save_strategy="no",
            disable_tqdm=True,
        )
        transformers.Seq2SeqTrainer(marian(job.task), arguments, collate, rows).train()
    return sum(tokens[2:STEPS]) / (times[1] - times[0])


def search(is_marian: bool) -> float:
    from onward.recipes.translate.batches import Source
    from onward.recipes.translate.search import Rules, beam_search
    from onward.trainer.devices import choose_device

    task = config_from_command(CONFIG, []).task
    pairs = sorted(list(task.data("test"))[:SEARCHED], key=lambda pair: len(pair.source))
    batches = [
        task.collate(pairs[at : at + SEARCH_BATCH]).source.ids.to(device())
        for at in range(0, SEARCHED, SEARCH_BATCH)
    ]
    model = (marian(task) if is_marian else task.model().to(choose_device("auto", True, 1))).eval()

    def lengths(ids: torch.Tensor) -> set[int]:
        if is_marian:
            limits = {"min_new_tokens": LENGTH, "max_new_tokens": LENGTH + 1}
            return {model.generate(ids, attention_mask=ids != 0, num_beams=BEAM, **limits).shape[1] - 2}
        rules = Rules(BEAM, word_reward=100, ratio=0, extra=LENGTH)  # so that none ends early
        return {len(found.ids) for found in beam_search([(model, 1.0)], Source(ids), rules)}

    with torch.no_grad(), torch.autocast(device(), torch.bfloat16):
        assert lengths(batches[0]) == {LENGTH}
        began = now()
        for ids in batches:
            lengths(ids)
    return SEARCHED / (now() - began)


if __name__ == "__main__":
    trainers = {"Marian": train_marian, "Onward": train_onward}
    if device() == "cuda":
        trainers["Onward, deterministic=false"] = partial(train_onward, deterministic=False)
    print_table(in_turn(trainers, ROUNDS), "target tokens a second", "Marian")
    searchers = {"Marian": partial(search, True), "Onward": partial(search, False)}
    print_table(in_turn(searchers, ROUNDS), f"sentences a second, with a beam of {BEAM}", "Marian")
