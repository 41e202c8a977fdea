import json
import random
import shutil
from pathlib import Path

import pytest

import toy
from onward import OnwardError
from processes import call, onward
from runs import assert_same_run, checkpoint, contents, events, manifest, saved, signed, starts


def flip(path, place):
    data = bytearray(path.read_bytes())
    data[place] ^= 0x10
    path.write_bytes(data)


HARMS = {
    "missing": Path.unlink,
    "empty": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "longer": lambda path: path.write_bytes(path.read_bytes() + b"\n"),
    "torn": lambda path: path.write_bytes(path.read_bytes()[:100].ljust(path.stat().st_size, b"\0")),
    "first bytes flipped": lambda path: flip(path, 20),
    "last bytes flipped": lambda path: flip(path, -5),
}


@pytest.fixture
def killed():
    toy.train("whole")
    call(toy.train, "run", kill_at=11).killed()
    assert saved("run") == [3, 6, 9]


@pytest.mark.slow
@pytest.mark.parametrize("file", ["manifest.json", "model.safetensors", "optimizer.safetensors"])
@pytest.mark.parametrize("harm", HARMS)
def test_a_damaged_checkpoint_is_set_aside_and_the_run_is_still_exact(killed, capsys, file, harm):
    HARMS[harm](checkpoint("run", 9) / file)
    damaged = {path.name: data for path, data in contents(checkpoint("run", 9)).items()}

    toy.train("run")

    assert starts("run") == [0, 6]
    assert f"step-00000009/{file}" in capsys.readouterr().err
    assert {path.name: data for path, data in contents("run/damaged").items()} == damaged
    assert_same_run("run", "whole")


def test_a_later_checkpoint_does_not_win_after_going_back(killed):
    for step in (6, 9):
        flip(checkpoint("run", step) / "optimizer.safetensors", -1)

    call(toy.train, "run", kill_at=5).killed()
    toy.train("run")

    assert starts("run") == [0, 3, 3]
    assert [row["moved_to"] for row in events("run", "damage")] == [
        "damaged/step-00000009",
        "damaged/step-00000006",
    ]
    assert_same_run("run", "whole")


def test_the_same_step_can_be_set_aside_twice(killed):
    for _ in range(2):
        flip(checkpoint("run", 9) / "model.safetensors", -1)
        call(toy.train, "run", kill_at=11).killed()

    assert sorted(path.name for path in Path("run/damaged").iterdir()) == ["step-00000009", "step-00000009-1"]


@pytest.mark.parametrize("loss", ["all damaged", "all deleted"])
def test_with_no_whole_checkpoint_the_run_stops_and_deletes_nothing(killed, loss):
    for step in saved("run"):
        if loss == "all damaged":
            flip(checkpoint("run", step) / "model.safetensors", -1)
        else:
            shutil.rmtree(checkpoint("run", step))
    before = contents("run/checkpoints"), Path("run/metrics.jsonl").read_bytes()

    for _ in range(2):
        assert "none of its checkpoints is whole" in call(toy.train, "run").refused()

    assert (contents("run/checkpoints"), Path("run/metrics.jsonl").read_bytes()) == before


@pytest.mark.parametrize("left", [3, 6, 9])
def test_any_checkpoint_survives_the_deletion_of_the_others(killed, left):
    for step in set(saved("run")) - {left}:
        shutil.rmtree(checkpoint("run", step))

    toy.train("run")

    assert starts("run") == [0, left]
    assert_same_run("run", "whole")


def test_a_checkpoint_of_a_newer_format_is_refused_by_name(killed):
    (checkpoint("run", 9) / "manifest.json").write_bytes(signed({"format": 7, "all": "new"}))
    before = contents("run/checkpoints")

    with pytest.raises(OnwardError, match=r"step-00000009/manifest.json has format 7.*Upgrade Onward"):
        toy.train("run")

    assert contents("run/checkpoints") == before


def test_a_flipped_bit_in_the_format_number_is_damage_and_no_call_to_upgrade(killed):
    path = checkpoint("run", 9) / "manifest.json"
    path.write_bytes(path.read_bytes().replace(b'{"format":2', b'{"format":3'))

    toy.train("run")

    assert starts("run") == [0, 6]


@pytest.mark.slow
def test_a_log_that_was_cut_is_reported_and_training_is_unharmed(killed, capsys):
    Path("run/metrics.jsonl").write_bytes(Path("run/metrics.jsonl").read_bytes()[:70])

    toy.train("run")

    assert "metrics.jsonl was changed or cut short" in capsys.readouterr().err
    assert manifest("run")["objects"] == manifest("whole")["objects"]
    assert all(json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines())


@pytest.mark.slow
def test_check_finds_a_flipped_bit_anywhere_in_any_checkpoint(killed):
    assert onward("check", "run").ok().out == "step 3: whole\nstep 6: whole\nstep 9: whole\n"
    chance = random.Random(0)
    for path in chance.sample(sorted(Path("run/checkpoints").glob("*/*")), 5):
        place = chance.randrange(path.stat().st_size)
        flip(path, place)
        outcome = onward("check", "run")
        flip(path, place)

        assert outcome.status == 1
        assert f"DAMAGED: {path}" in outcome.out
        assert outcome.out.count("whole") == 2


def test_check_refuses_what_is_no_run():
    assert "not a run folder" in onward("check", "nowhere").refused()
