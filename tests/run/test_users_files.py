"""Onward removes only what it made."""

import os
import shutil
import sys
from pathlib import Path

import toy
from commands import cli
from processes import call, die
from runs import checkpoint, contents, events, saved


def put(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("mine")
    return path


def test_a_linked_checkpoint_is_left_alone():
    toy.train("run", 6)
    shutil.move(checkpoint("run", 3), "archive")
    checkpoint("run", 3).symlink_to(Path("archive").absolute())
    before = contents("archive")

    toy.train("run", 21)

    assert contents("archive") == before
    assert saved("run") == [3, 15, 18, 21]


def test_files_put_in_a_checkpoint_outlast_it_whenever_they_come():
    toy.train("run", 6)
    names = {3: "results/scores.csv", 6: "adapter.safetensors", 9: "model.safetensors", 100: "notes.txt"}
    own = [put(checkpoint("run", step) / name) for step, name in names.items() if step != 9]

    def write_ahead(run, _):
        if run.step == 7:
            put(checkpoint("run", 9) / names[9])

    toy.train("run", 21, in_step=write_ahead)
    own += [checkpoint("run", 9) / names[9], put(checkpoint("run", 3) / "late.safetensors")]
    toy.train("run", 27)

    assert [path.read_text() for path in own] == ["mine"] * 5
    assert sorted(os.listdir(checkpoint("run", 6))) == ["adapter.safetensors", "removed"]
    assert saved("run") == [21, 24, 27]
    cli("check", "run")
    assert not events("run", "damage")


def test_also_through_a_kill_in_the_middle_of_a_removal():
    def dying_as_it_removes():
        sys.addaudithook(lambda event, given: event == "os.remove" and "03/optimizer" in str(given) and die())
        toy.train("run", 21)

    toy.train("run", 6)
    own = put(checkpoint("run", 3) / "adapter.safetensors")
    call(dying_as_it_removes).killed()
    toy.train("run", 21)

    assert own.exists()
    assert sorted(os.listdir(own.parent)) == ["adapter.safetensors", "removed"]
