import itertools
from pathlib import Path

import pytest
import torch
from torch import nn

from commands import recipe
from onward import train
from processes import call, command, die, onward
from recipes.classifying import logits_of, refusal, whole_batch, write_vectors
from runs import assert_same_run, starts, tensors
from tiny_encoder import make_tiny_encoder

Classify = recipe("classify")
TABLE = """before,text,label,mood
it was bad,good,joy,up
,this film was very bad,anger,down
the film is very very good,it is not a good film,anger,down
not this,the film,calm,up
"""
SMALL = {"width": 6, "layers": 2, "embedding": 16, "hidden": [12]}
PAIR = ["before", "text"]
both_sources = pytest.mark.parametrize("source", ["encoder", "vectors"])


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    return {
        "encoder": {"pretrained": str(make_tiny_encoder(folder / "encoder"))},
        "vectors": {"vectors": write_vectors(folder / "words.vec")},
    }


@pytest.fixture
def lstm(sources):
    def make(source="vectors", head=(), **settings):
        torch.manual_seed(0)
        Path("train.csv").write_text(TABLE)
        return Classify(train=Path("train.csv"), lstm=SMALL | dict(head), **sources[source], **settings)

    return make


@pytest.mark.parametrize("bidirectional", [True, False])
@pytest.mark.parametrize("summary", ["concat", "sum", "sum_outputs"])
def test_the_head_equals_a_stacked_lstm_run_on_each_text_alone(lstm, summary, bidirectional):
    task = lstm(head={"summary": summary, "bidirectional": bidirectional})
    model = task.model()
    stacked = nn.LSTM(5, 6, num_layers=2, bidirectional=bidirectional)
    nn.utils.vector_to_parameters(
        nn.utils.parameters_to_vector(model.body.lstm.parameters()), stacked.parameters()
    )

    def alone(example):
        outputs, (finals, _) = stacked(model.body.encoder.vectors[example["input_ids"]])
        vector = {"concat": finals.flatten(), "sum": finals.sum(0), "sum_outputs": outputs.sum(0)}[summary]
        return model.classifier(model.hidden[0](model.body.embedding(vector.relu()).relu()).relu())

    expected = torch.stack([alone(example) for example in task.data("train")])
    torch.testing.assert_close(logits_of(task, model, whole_batch(task)), expected)


@pytest.mark.parametrize("context", ["joined", "pooled", "embedding"])
@both_sources
def test_logits_depend_on_the_context_but_not_on_padding_or_neighbours(lstm, source, context):
    task = lstm(source, {"summary": "sum_outputs"}, text=PAIR, context=context)
    model, together = task.model(), whole_batch(task)
    alone = torch.cat([logits_of(task, model, task.collate([example])) for example in task.data("train")])
    torch.testing.assert_close(logits_of(task, model, together), alone)

    Path("other.csv").write_text(TABLE.replace("it was bad", "this is good"))
    task.valid = Path("other.csv")
    other = logits_of(task, model, task.collate(list(task.data("valid"))))
    assert torch.isclose(other, alone, atol=1e-6).all(dim=1).tolist() == [False, True, True, True]
    assert task.data("valid").fingerprint != task.data("train").fingerprint


@pytest.mark.parametrize("context", ["pooled", "embedding"])
def test_no_gradient_flows_through_a_context_that_is_read_apart(lstm, context):
    task = lstm("encoder", text=PAIR, context=context)
    model, batch = task.model(), task.collate([task.data("train")[0]])
    task.loss(model, batch).terms["loss"].backward()

    reached = model.body.encoder.embeddings.word_embeddings.weight.grad.any(dim=1).nonzero().flatten()
    assert set(reached.tolist()) == set(batch["input_ids"][0].tolist())
    assert set(batch["context"]["input_ids"][0].tolist()) - set(reached.tolist())


def test_a_context_under_autocast_does_not_cut_off_the_texts_gradient(lstm):
    task = lstm("encoder", text=PAIR, context="embedding")
    model = task.model()
    with torch.autocast("cpu", torch.bfloat16):
        loss = task.loss(model, whole_batch(task)).terms["loss"]
    loss.backward()
    assert [name for name, p in model.named_parameters() if p.requires_grad and p.grad is None] == []


@pytest.mark.parametrize(
    ("source", "freeze", "frozen"),
    [
        ("encoder", [], "body.encoder.pooler."),
        ("encoder", ["body.encoder.*"], "body.encoder."),
        ("encoder", ["body.*"], "body."),
        ("vectors", [], "body.encoder."),
    ],
)
def test_one_step_moves_every_trainable_tensor_and_no_frozen_one(lstm, source, freeze, frozen):
    settings = {"steps": 1, "schedule": {"name": "constant", "warmup": 0}, "optimizer": {"weight_decay": 0}}
    model = train(lstm(source), dir="run", freeze=freeze, threads=1, **settings).model

    before, after = tensors("run", 0), tensors("run", 1)
    names = {name for name in model.state_dict() if not name.endswith("key.bias")}  # softmax cancels it
    still = {name for name in names if before["model", name] == after["model", name]}
    assert still == {name for name in names if name.startswith(frozen)} != set()
    assert "hidden.0.weight" in names - still


def test_a_warm_start_without_the_last_layer_fits_another_number_of_classes(lstm):
    settings = {"threads": 1, "schedule": {"name": "constant", "warmup": 0}}
    train(lstm(), dir="three", steps=2, **settings)
    train(
        lstm(label="mood"), dir="two", steps=1, init={"from": "three", "skip": ["classifier.*"]}, **settings
    )

    old, new = tensors("three", 2), tensors("two", 0)
    changed = {name for (owner, name) in new if owner == "model" and new[owner, name] != old[owner, name]}
    assert changed == {"classifier.weight", "classifier.bias"}
    assert new["model", "classifier.weight"]["shape"] == [2, 12]


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_bytes(sources):
    def killed_in_step_5(arguments):
        slices, loss = itertools.count(1), Classify.loss
        Classify.loss = lambda *given: die() if given[1].training and next(slices) == 9 else loss(*given)
        command(*arguments)

    Path("train.csv").write_text(TABLE)
    vectors = sources["vectors"]["vectors"]
    arguments = (
        f"train classify task.train=train.csv task.valid=train.csv task.vectors={vectors} "
        "task.lstm.width=6 task.lstm.layers=2 task.lstm.dropout=0.3 task.text=[before,text] "
        "task.context=embedding task.per_class=true batch_size=2 slices=2 threads=1 epochs=4 log.every=1 "
        "checkpoint.every=1 checkpoint.leave_out_frozen=true"
    ).split()
    onward(*arguments, "dir=a").ok()
    call(killed_in_step_5, [*arguments, "dir=b"]).killed()
    onward("train", "b").ok()

    assert starts("b")[1] > 0
    assert_same_run("a", "b")
    onward("eval", "b").ok()  # which has to build the vectors that the checkpoint leaves out
    assert "task.lstm" in onward("train", "b", "task.lstm.dropout=0.2").refused()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("task.lstm.widht=3", "Did you mean task.lstm.width?"),
        ("task.lstm.layers=0", "task.lstm.layers is 0"),
        ("task.context=pooled", "needs the LSTM head and two columns"),
        ("task.vectors=absent.vec", "task.vectors: cannot read"),
    ],
)
def test_a_bad_setting_is_refused(setting, message):
    Path("train.csv").write_text(TABLE)
    assert message in onward("train", "classify", "task.train=train.csv", "dir=run", setting).refused()


def test_true_stands_for_the_default_sizes_and_vectors_need_no_more():
    def head(**settings):
        return Classify(train=Path("train.csv"), **settings).lstm

    assert head(lstm=True) == head(lstm={}) == head(vectors=Path("words.vec"))
    assert head(lstm=True).width == 256
    assert head(lstm=False) is head() is None


def test_vectors_of_another_language_are_refused():
    Path("train.csv").write_text(TABLE)
    with refusal("none of the training data's words"):
        Classify(train=Path("train.csv"), vectors=write_vectors(Path("de.vec"), ["gut"])).data("train")
