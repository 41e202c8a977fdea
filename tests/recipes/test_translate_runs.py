import json
import os
from pathlib import Path

import pytest
import sacrebleu

from drilling import assert_passes_the_drill, in_each_mode
from processes import command, onward, together
from recipes.translating import MODELS, WORDS, arguments, write_pairs
from runs import contents, manifest, metrics, tensors

SIZES = {"width": 32, "encoder_layers": 1, "decoder_layers": 1, "dropout": 0}
FAST = ["max_tokens=256", "optimizer.lr=1e-2", "schedule.warmup=30", "samples.every=null"]


@pytest.fixture(scope="module")
def copier(tmp_path_factory):
    """A run that has learnt to copy, in a folder with its data."""
    folder, before = tmp_path_factory.mktemp("copier"), Path.cwd()
    os.chdir(folder)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("ONWARD_CACHE", str(folder / "cache"))
            write_pairs(count=1000), write_pairs("valid", 50)
            given = arguments(**SIZES, test=["valid.de", "valid.en"])
            onward("train", *given, *FAST, "steps=500", "eval.every=100", "ema=0.95", "dir=run").ok()
    finally:
        os.chdir(before)
    return folder / "run"


def evaluated(run, *settings):
    return json.loads(onward("eval", run, "--json", *settings).ok().out)


@pytest.mark.slow
def test_it_learns_to_copy_and_its_bleu_is_sacrebleus_on_what_predict_writes(copier):
    onward("predict", copier, copier.parent / "valid.de", "--out", "out.txt").ok()

    (scores,), bleu = metrics(copier, "test"), sacrebleu.BLEU()
    references = (copier.parent / "valid.en").read_text().splitlines()
    assert (
        scores["bleu"] == bleu.corpus_score(Path("out.txt").read_text().splitlines(), [references]).score > 90
    )
    assert scores["signature"] == str(bleu.get_signature())
    assert (
        manifest(copier)["kept"]["best"] == max(metrics(copier, "valid"), key=lambda row: row["bleu"])["step"]
    )


@pytest.mark.slow
def test_predict_keeps_the_order_and_empty_lines_and_names_a_line_that_is_too_long(copier):
    Path("in.txt").write_text("drei eins zwei\n\nacht\nvier sechs eins zwei\n")
    onward("export", copier, "--out", "out").ok()

    refused = onward("predict", "out", "in.txt", "--out", "out.txt", "task.max_length=3").refused()
    cutting = ["task.max_length=3", "task.invalid=skip", f"task.ensemble={copier}"]
    onward("predict", "out", "in.txt", "--out", "out.txt", *cutting).ok()

    assert "in.txt, line 4 has 4 tokens" in refused
    assert Path("out.txt").read_text() == "DREI EINS ZWEI\n\nACHT\nVIER SECHS EINS\n"


@pytest.mark.slow
def test_the_adversary_raises_the_loss_more_than_random_swaps_and_the_drop_is_reported(copier):
    aimed, blind = (
        evaluated(copier, "task.attack=true", f"task.adversary.{setting}")
        for setting in ("criterion=cross_entropy", "name=random")
    )

    assert aimed["perplexity_attacked"] > blind["perplexity_attacked"] > aimed["perplexity"]
    assert aimed["bleu_drop"] == aimed["bleu"] - aimed["bleu_attacked"] > 20


@pytest.mark.slow
def test_a_loaded_model_is_scored_before_training_and_must_keep_its_vocabulary(copier):
    write_pairs(words=WORDS[::-1]), write_pairs("valid", 50)
    start = ["train", *arguments(**SIZES), f"init.from={copier}", *FAST]

    refused = onward(*start, "steps=1", "dir=other").refused()
    onward(*start, f"task.vocabulary_from={copier}", "steps=1", "dir=weights").ok()
    onward(*start, f"task.vocabulary_from={copier}", "init.state=true", "steps=501", "dir=state").ok()

    assert "Add task.vocabulary_from" in refused
    assert not Path("other").exists()
    assert metrics("weights", "valid")[0]["bleu"] == evaluated(copier)["bleu"]
    assert [row["step"] for row in metrics("state", "valid")] == [500, 501]


@pytest.mark.slow
def test_several_models_are_restored_into_one(copier):
    write_pairs(), write_pairs("valid", 50)
    onward("train", *arguments(**SIZES), f"task.vocabulary_from={copier}", "steps=1", "dir=fresh").ok()
    onward("train", *arguments(**SIZES), "steps=1", "dir=strange").ok()

    onward("train", *arguments(**SIZES, members=["fresh", str(copier)]), "steps=1", "dir=both").ok()
    mixed = onward("train", *arguments(**SIZES, members=["fresh", "strange"]), "dir=bad").refused()

    both, best = (
        tensors("both", 0),
        [tensors(run, manifest(run)["kept"]["best"]) for run in ("fresh", copier)],
    )
    name = "members.{}.decoder.layers.0.attention.out.weight"
    assert both["model", name.format(0)] == best[0]["model", name.format(0)]
    assert both["model", name.format(1)] in [
        t for (owner, key), t in best[1].items() if owner == "ema" and key.endswith(name.format(0))
    ]
    assert "another vocabulary" in mixed
    other_heads = arguments(**SIZES, heads=4, members=["fresh", str(copier)])
    assert "fresh has task.heads=2" in onward("train", *other_heads, "dir=bad").refused()
    all_on_the_other = [
        "task.ensemble=fresh",
        "task.ensemble_weights=[0,1]",
        "task.valid=[valid.de,valid.en]",
    ]
    assert evaluated(copier, *all_on_the_other)["loss"] == pytest.approx(evaluated("fresh")["loss"])
    assert "another vocabulary" in onward("eval", copier, "task.ensemble=strange").refused()


@pytest.mark.slow
def test_other_text_on_resume_or_in_a_phase_cannot_change_the_vocabulary():
    write_pairs(), write_pairs("more", words=WORDS[::-1])
    start, more = ["train", *arguments(valid=None), "samples.every=null"], "[more.de,more.en]"
    onward(*start, "steps=1", "dir=run").ok()
    before = contents("run/assets")

    resumed = onward(*start, "steps=2", "dir=run", f"task.train={more}", "--accept-changes")
    phased = onward(*start, f"phases=[{{steps: 1}}, {{steps: 1, task: {{train: {more}}}}}]")

    assert "Add task.vocabulary_from" in resumed.refused()
    assert contents("run/assets") == before
    assert "another vocabulary" in phased.refused()


@pytest.mark.slow
def test_fsdp_is_refused_and_does_not_hang():
    write_pairs(), write_pairs("valid", 4)

    outcomes = together(2, command, "train", *arguments(), "parallel=fsdp")

    assert "does not go with parallel=fsdp" in outcomes.err and 0 not in outcomes.statuses


@pytest.mark.slow
def test_a_phase_can_change_the_adversary():
    write_pairs()
    phases = [{"steps": 4, "task": {"adversary": {"warmup_epochs": 0, "swaps": swaps}}} for swaps in (1, 3)]

    assert_passes_the_drill((1,), *arguments(valid=None), f"phases={json.dumps(phases)}", "schedule.warmup=1")


DRILLED = MODELS | {
    "adversarial": {"adversary": {"warmup_epochs": 0}, "tokens": "subwords", "vocabulary": 50}
}


@pytest.mark.slow
@in_each_mode(DRILLED)
def test_it_passes_the_drill_in_mid_epoch_with_token_batches(mode, processes):
    write_pairs(count=200), write_pairs("valid", 4)
    settings = arguments(**DRILLED[mode], beam=2, output_ratio=0)

    assert_passes_the_drill(processes, *settings, "max_tokens=64", "steps=8", "schedule.warmup=2")
