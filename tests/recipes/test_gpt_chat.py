"""Chats and LoRA, checked against transformers' and peft's own results."""

import csv
import json
import random
from pathlib import Path

import pytest
import torch
import transformers

import onward
from commands import cli, recipe
from drilling import assert_passes_the_drill
from processes import call, command
from recipes.tiny_gpt import make_tiny_gpt, sentence
from runs import manifest

peft = pytest.importorskip("peft")
Gpt = recipe("gpt")
TURNS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}"
TEMPLATE = "[the system]" + TURNS + "{{ '<assistant>' if add_generation_prompt }}"


def model_with(template=TEMPLATE, kind="llama"):
    folder = make_tiny_gpt("tiny", kind, positions=128)
    Path(folder, "chat_template.jinja").write_text(template) if template else None
    return folder


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def write_chats(rows=None, name="chats.jsonl"):
    chance = random.Random(0)
    usual = [{"messages": chat(*(sentence(chance) for _ in range(2 + n % 2 * 2)))} for n in range(12)]
    Path(name).write_text("".join(f"{json.dumps(row)}\n" for row in (usual if rows is None else rows)))
    return Path(name)


def learnt(rows, template=TEMPLATE, **settings):
    """Each example's text, with the targets in capitals."""
    task = Gpt(write_chats(rows), mode="chat", pretrained=model_with(template), valid_size=0, **settings)
    data, decode = task.data("train"), transformers.AutoTokenizer.from_pretrained("tiny").decode
    pieces = (
        [(decode([t]), is_target) for t, is_target in zip(*data[n], strict=True)] for n in range(len(data))
    )
    texts = ("".join(text.upper() if is_target else text for text, is_target in each) for each in pieces)
    return [text.replace("<|endoftext|>", "$").replace("<|ENDOFTEXT|>", "#") for text in texts]


def test_only_the_assistants_tokens_and_their_ends_are_learnt_in_each_form():
    rows = [
        {"messages": chat("a film", "good", "why", "the plot", "unanswered")},
        {"Prompt": chat("a film", "good", "why"), "completion": chat("", "the plot")[1:]},
        {"prompt": "a film is", "completion": " good"},
    ]

    assert learnt(rows) == [
        "[the system]<user>a film$<assistant>GOOD#<user>why$<assistant>THE PLOT#",
        "[the system]<user>a film$<assistant>good$<user>why$<assistant>THE PLOT#",
        "a film is GOOD#",
    ]


def test_turns_as_json_in_a_table_and_a_system_column_are_read():
    with open("chats.csv", "w", newline="") as file:
        row = ["be good", json.dumps(chat("a film")), json.dumps(chat("", "bad")[1:])]
        csv.writer(file).writerows([["system", "prompt", "completion"], row])
    task = Gpt(Path("chats.csv"), mode="chat", pretrained=model_with(), valid_size=0)

    assert task.data("train").describe(0).endswith("<user>a film<|endoftext|><assistant>[bad<|endoftext|>]")
    assert "<system>be good" in task.summary()


def test_what_looks_like_a_mistake_is_named():
    typo = [*chat("a", "b", "c"), {"role": "asistant", "content": "d"}]
    rows = [{"messages": typo}, {"messages": chat("a", " ")}, {"prompt": "a", "completion": ""}]
    task = Gpt(write_chats(rows), mode="chat", pretrained=model_with(), valid_size=0)
    task.data("train")

    found = [fault.partition("line ")[2].partition(".")[0] for fault in task.data_faults()]
    assert found == ["1 has the role 'asistant'", "2 has an empty answer", "3 has an empty completion"]
    with pytest.raises(onward.OnwardError, match="the model reads 128"):
        task.inputs(write_chats([{"prompt": "a " * 200}], "long.jsonl"))


def test_a_model_with_no_template_gets_a_plain_one():
    assert learnt([{"messages": chat("a film", "good")}], None) == ["User: a film\nAssistant: GOOD#"]


def test_a_template_that_rewrites_earlier_turns_gives_an_example_for_each_answer_and_no_date():
    forgets = TEMPLATE.replace("m.content", "m.content if loop.last or m.role == 'user' else '-'")
    dated = forgets.replace("the system", "{{ strftime_now('%Y') }}")

    assert learnt([{"messages": chat("a", "good", "b", "bad")}], dated) == [
        "[2024]<user>a$<assistant>GOOD#",
        "[2024]<user>a$<assistant>-$<user>b$<assistant>BAD#",
    ]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"messages": chat("a", "b")}, {"conversations": []}], "line 2: 'messages' is missing"),
        ([{"messages": [{"from": "human", "value": "a"}]}], "turn 1 of 'messages' lacks a role"),
        ([{"messages": chat("a")}], "no answer to learn: its roles are user"),
        ([{"prompt": "a"}], "'completion' is not"),
        ([{"messages": chat("a " * 200, "b")}], "has no answer within 128 tokens"),
        ([["a"]], "line 1 is not a JSON object"),
        ([], "is empty"),
    ],
)
def test_bad_chats_are_refused_with_their_line(rows, message):
    with pytest.raises(onward.OnwardError, match=message):
        learnt(rows)


@pytest.mark.parametrize(
    ("kind", "is_packed"), [("llama", 1), ("gpt2", 1), ("gemma2", 0), ("cohere", 1), ("gpt1", 0)]
)
def test_loss_and_gradients_are_those_of_each_chat_alone(kind, is_packed, monkeypatch):
    monkeypatch.setattr("onward.recipes.gpt.chunked_loss._LOGITS_AT_ONCE", 1)
    task = Gpt(write_chats(), mode="chat", pretrained=model_with(kind=kind), valid_size=0, dropout=0)
    chats = list(map(task.data("train").__getitem__, range(12))) * 2
    ours, theirs = task.model(), transformers.AutoModelForCausalLM.from_pretrained("tiny")
    batch, expected = task.collate(chats), 0

    (loss := task.loss(ours, batch).terms["loss"] / task.counts(batch)["loss"]).backward()
    for tokens, is_target in ((torch.tensor(t).long()[None], torch.tensor(m)[None]) for t, m in chats):
        expected += theirs(tokens, labels=tokens.where(is_target, -100)).loss * is_target.sum()
    (expected := expected / len(batch["targets"])).backward()

    assert len(batch["targets"]) > 128  # so there are several chunks
    assert (batch["inputs"]["input_ids"].numel() < sum(len(t) - 5 for t, _ in chats)) == is_packed
    torch.testing.assert_close(loss, expected)
    gradients = [[each.grad for each in model.parameters()] for model in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=1e-4)


def test_a_model_that_does_more_than_its_body_and_head_is_refused():
    task = Gpt(write_chats(), mode="chat", pretrained=model_with())
    model, batch = task.model(), task.collate([task.data("train")[0]])
    task.initialize(model, batch)
    model.register_forward_hook(lambda _, __, output: type(output)(logits=2 * output.logits))

    with pytest.raises(onward.OnwardError, match="cannot compute in chunks"):
        task.initialize(model, batch)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_an_adapter_is_saved_alone_and_exported_for_peft_or_merged(kind):
    task = {"mode": "chat", "train": write_chats(), "model": model_with(kind=kind), "lora": {"rank": 2}}
    transformers.GenerationConfig(eos_token_id=[0, 1]).save_pretrained("tiny")
    trained = onward.train("gpt", task=task, dir="run", steps=6, optimizer={"lr": 0.02}).model
    cli("export", "run", "--out", "adapter")
    cli("export", "run", "--out", "merged", "--merge")
    cli("export", "adapter", "--out", "again", "--merge")

    stored = manifest("run")["objects"]["model"]["tensors"]
    assert all((".lora_" in name) == bool(entry["file"]) for name, entry in stored.items())
    load, tokens = transformers.AutoModelForCausalLM.from_pretrained, torch.arange(20)[None]
    expected, adapted = trained(tokens).logits, peft.PeftModel.from_pretrained(load("tiny"), "adapter")
    assert (expected - load("tiny")(tokens).logits).abs().max() > 0.01
    for model in (adapted, load("adapter"), load("merged"), onward.load("adapter"), onward.load("merged")):
        torch.testing.assert_close(model(tokens).logits, expected, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(load("merged").state_dict(), adapted.merge_and_unload().state_dict())
    assert Path("again/model.safetensors").read_bytes() == Path("merged/model.safetensors").read_bytes()

    write_chats(
        [{"id": 7, "prompt": "a film"}, {"id": 8, "messages": chat("the plot", "left out")}], "new.jsonl"
    )
    cli("predict", "adapter", "new.jsonl", "--out", "answers.jsonl", "task.sample_length=6")
    tokenizer = transformers.AutoTokenizer.from_pretrained("adapter")
    for row in map(json.loads, Path("answers.jsonl").read_text().splitlines()):
        asked = tokenizer.apply_chat_template(
            chat(row["prompt"]), add_generation_prompt=True, return_tensors="pt"
        )
        whole = load("merged").generate(asked["input_ids"], max_new_tokens=6, do_sample=False)[0]
        answer = tokenizer.decode(whole[asked["input_ids"].shape[1] :], skip_special_tokens=True)
        assert (row["prompt"], row["answer"]) == ({7: "a film", 8: "the plot"}[row["id"]], answer.strip())

    assert load("merged").generation_config.eos_token_id == [0, 1]
    with pytest.raises(onward.OnwardError, match="Only one of"):
        onward.train("gpt", task=task, dir="warm", init={"from": "merged"})
    onward.train("gpt", task=task | {"model": "merged"}, dir="next", steps=1)
    assert "the base model that this adapter needs" in call(command, "export", "next", "--out", "merged").err

    base = load("tiny")
    base.get_input_embeddings().weight.data += 1
    base.save_pretrained("tiny")
    with pytest.raises(onward.OnwardError, match="an adapter for other weights"):
        onward.load("adapter")


@pytest.mark.slow
def test_lora_on_chats_passes_the_drill():
    task = [f"task.train={write_chats()}", f"task.model={model_with()}", "task.lora.dropout=0.1"]
    asked = ["task.prompts=[film]", "task.sample_length=3", "batch_size=4"]

    assert assert_passes_the_drill((2, 1), "gpt", "task.mode=chat", *task, *asked)
