import dataclasses
import itertools
import math
from pathlib import Path

import pytest
import torch
from torch import nn

from onward.recipes.common.layers import Dropout, EncoderLayer, Sizes, attend
from onward.recipes.translate.search import Rules, beam_search
from onward.recipes.translate.vocabulary import END, PAD, UNKNOWN
from recipes.translating import MODELS, batch_of, lively_model, translate, write, write_pairs

TWO = {"members": [Path("a"), Path("b")]}
ALL_MODELS = MODELS | {how: TWO | {"combine": how} for how in ("logits", "probabilities", "bottleneck")}
each_model = pytest.mark.parametrize("kind", ALL_MODELS)


def built(kind, train=None, **settings):
    task = translate(train, **ALL_MODELS[kind] | settings)
    dataclasses.replace(task, members=[]).export(Path())
    task.reopen(Path())  # so that the members need not exist
    return task, lively_model(task)


def uncached(model, source, prefix):
    """The next token's log-probabilities, from the whole prefix read afresh."""
    return model.advance(torch.tensor([[END, *prefix]]), model.start(source))[0][0]


def rescored(model, source, ids, rules):
    total = sum(uncached(model, source, ids[:at])[token] for at, token in enumerate([*ids, END]))
    total += rules.word_reward * len(ids) + rules.unknown_reward * ids.count(UNKNOWN)
    return total.item() / (len(ids) + 1) ** rules.length_penalty


@pytest.fixture(autouse=True)
def no_gradients(request):
    with torch.set_grad_enabled("weight" in request.node.name):
        yield


@each_model
def test_a_beam_of_one_with_its_cache_equals_greedy_decoding_without(kind):
    task, model = built(kind)

    found = beam_search([(model, 1.0)], batch_of(task, range(6)).source, Rules(1, ratio=1, extra=2))

    for row, (ids, _) in enumerate(found):
        source, greedy = batch_of(task, [row]).source, []
        while len(greedy) < source.ids.shape[1] + 1:
            chances = uncached(model, source, greedy)
            chances[[PAD] if greedy else [PAD, END]] = -math.inf
            if chances.argmax() == END:
                break
            greedy.append(int(chances.argmax()))
        assert ids == greedy
    assert len({tuple(ids) for ids, _ in found}) > 2


@each_model
def test_a_translation_does_not_depend_on_its_batch_and_has_its_teacher_forced_score(kind):
    task, model = built(kind)
    rules = Rules(3, 0.7, word_reward=0.4, unknown_reward=-0.5, ratio=1, extra=3)

    found = beam_search([(model, 1.0)], batch_of(task, range(6)).source, rules)

    for row, (ids, score) in enumerate(found):
        source = batch_of(task, [row]).source
        assert beam_search([(model, 1.0)], source, rules)[0].ids == ids
        assert score == pytest.approx(rescored(model, source, ids, rules), abs=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["transformer", "lstm"])
@pytest.mark.parametrize("penalty", [0, 1])
def test_a_wide_beam_finds_what_exhaustive_search_finds(kind, penalty):
    task, model = built(kind, write("toy", "a\nb a\nb b a\na a\n", "a\nb\na\nb\n"))
    rules = Rules(100, penalty, word_reward=1.0, ratio=0, extra=3)
    everything = [
        list(ids) for length in (1, 2, 3) for ids in itertools.product([UNKNOWN, 3, 4], repeat=length)
    ]

    found = beam_search([(model, 1.0)], batch_of(task, range(4)).source, rules)

    for row, (ids, _) in enumerate(found):
        source = batch_of(task, [row]).source
        assert ids == max(everything, key=lambda ids: rescored(model, source, ids, rules))


def test_an_ensemble_weighs_log_probabilities_and_with_itself_changes_nothing():
    task, model = built("transformer")
    other, source, rules = (
        lively_model(translate(architecture="lstm"), 1),
        batch_of(task, [0]).source,
        Rules(3),
    )

    (alone,), (doubled,) = (beam_search(m, source, rules) for m in ([(model, 1.0)], [(model, 0.5)] * 2))
    ((ids, score),) = beam_search([(model, 0.25), (other, 0.75)], source, rules)

    assert doubled == alone
    assert score == pytest.approx(
        0.25 * rescored(model, source, ids, rules) + 0.75 * rescored(other, source, ids, rules)
    )


@each_model
def test_the_loss_is_the_smoothed_cross_entropy_of_each_sentence_alone(kind):
    task, model = built(kind, label_smoothing=0.2)
    batch, expected = batch_of(task, range(4)), 0
    for row in range(4):
        source, ids = batch_of(task, [row]).source, task.data("train")[row].target.tolist()
        for at, token in enumerate([*ids, END]):
            chances = uncached(model, source, ids[:at])
            expected -= 0.8 * chances[token] + 0.2 * chances.mean()

    torch.testing.assert_close(task.loss(model.train(), batch).terms["clean"], expected)
    assert task.counts(batch) == {"clean": sum(len(task.data("train")[row].target) + 1 for row in range(4))}


@pytest.mark.parametrize("kind", ["transformer", "lstm"])
@pytest.mark.parametrize(("weight", "rows"), [(0, [0, 2]), (2, [0, 1, 1, 2])])
def test_a_weight_is_like_giving_the_pair_that_many_times(kind, weight, rows):
    Path("weights").write_text(f"1\n{weight}\n1\n")
    plain, model = built(kind, write_pairs(count=3))
    weighted = dataclasses.replace(plain, weights=Path("weights"))

    def loss_and_gradients(task, rows):
        loss = task.loss(model.train(), batch_of(task, rows)).terms["clean"]
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    torch.testing.assert_close(
        loss_and_gradients(weighted, range(3)), loss_and_gradients(plain, rows), rtol=1e-10, atol=1e-12
    )


@pytest.mark.parametrize("characters", ["cnn", "lstm", None])
def test_only_characters_tell_unknown_words_apart(characters):
    task = translate(characters=characters)
    Path("new").write_text("neun\nzehn\n")
    source = task.collate(list(task.inputs(Path("new")))).source

    first, second = lively_model(task).embed(source)

    assert source.ids.tolist() == [[UNKNOWN, END]] * 2
    assert torch.equal(first[0], second[0]) == (characters is None)


@pytest.mark.parametrize("norm_first", [False, True])
def test_an_encoder_layer_equals_torchs(norm_first):
    ours = EncoderLayer(Sizes(8, 2, 16, 0.0, norm_first), nn.ReLU()).double()
    theirs = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True, norm_first=norm_first).double()
    attention, feed_forward = ours.attention, ours.feed_forward
    parts = [
        attention.project,
        attention.out,
        feed_forward.up,
        feed_forward.down,
        attention.norm,
        feed_forward.norm,
    ]
    for own, other in zip((p for part in parts for p in part.parameters()), theirs.parameters(), strict=True):
        other.copy_(own.normal_())
    x, is_real = torch.randn(2, 5, 8).double(), torch.arange(5) < torch.tensor([[5], [3]])

    torch.testing.assert_close(ours(x, is_real)[is_real], theirs(x, src_key_padding_mask=~is_real)[is_real])


@pytest.mark.parametrize("length", [7, 300])
def test_attention_is_causal_when_short_and_when_long(length):
    query, key, value = torch.randn(3, 1, 2, length, 4).double()

    expected = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)

    torch.testing.assert_close(attend(query, key, value, None, True), expected.transpose(1, 2).flatten(2))


def test_dropout_drops_its_share_at_each_place_of_a_draw_and_keeps_the_mean():
    torch.manual_seed(0)

    out = Dropout(0.3)(torch.ones(100_001, 4))

    assert (out == 0).double().mean(0).tolist() == pytest.approx([0.3] * 4, abs=0.005)
    assert out.mean().item() == pytest.approx(1, abs=0.005)
    assert torch.equal(Dropout(0.3).eval()(out), out)
