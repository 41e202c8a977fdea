"""Tokens and passwords reach no file, and may be rotated."""

import dataclasses
import sys
from pathlib import Path

import pytest
from pydantic import SecretStr

import onward
from commands import cli
from onward.redaction import redacted, redacted_command
from runs import contents, events
from trainer.toy import Toy

OLD, NEW = "Old0secret0value", "New1secret1value"


def holding(secret, root="."):
    return [str(path) for path, data in contents(root).items() if secret.encode() in data]


@pytest.mark.parametrize(
    ("name", "value", "stored"),
    [
        ("hfToken", "abc", "<hidden>"),
        ("db.password", "hunter2", "<hidden>"),
        ("token", OLD, "<hidden>"),
        ("service_key", "a1" * 16, "<hidden>"),
        ("note", f"use hf_{'aB' * 17} here", "use <hidden> here"),
        ("url", "https://me:p@ss@host/a.csv", "https://<hidden>@host/a.csv"),
        ("url", "https://host/a?split=b&access_token=x1", "https://host/a?split=b&access_token=<hidden>"),
        ("url", "https://host/a?X-Amz-Date=1&X-Amz-Signature=f", "https://host/a?<hidden>"),
        ("headers", "Bearer abcdef123456", "Bearer <hidden>"),
        ("pad_token", "<|endoftext|>", None),
        ("trigger_token", "myconcept1", None),
        ("token", "international", None),
        ("label_key", "sentiment_2024", None),
        ("token_file", "secret0.txt", None),
        ("revision", "0123456789abcdef" * 2, None),
        ("url", "ssh://git@host:22/repo@main", None),
        ("url", "hf://datasets/glue@refs/convert", None),
        ("model", "sk-learn-baseline-with-long-name", None),
    ],
)
def test_what_counts_as_a_secret(name, value, stored):
    assert redacted({name: value}) == {name: stored or value}


def test_a_command_keeps_its_other_words():
    words = ["--token", "abc", "--api-key=x", "hub.token=y", "--lr", "0.1", "--max-tokens", "9", "a1" * 16]
    plain = ["--max_token", "512", "--revision", "a1" * 20]

    assert redacted_command(plain) == plain
    assert redacted_command(["-H", f"X-Api-Key: {OLD}"]) == ["-H", "X-Api-Key: <hidden>"]
    assert redacted_command(words) == [
        *("--token", "<hidden>", "--api-key=<hidden>", "hub.token=<hidden>"),
        *("--lr", "0.1", "--max-tokens", "9", "<hidden>"),
    ]


def test_an_own_loop_gets_the_rotated_token_back_in_its_state(monkeypatch):
    class Remote(list):
        fingerprint = property(lambda _: sys.argv[4])

    def train(token, steps):
        monkeypatch.setattr(
            sys, "argv", ["train.py", "--token", token, "--data", f"https://me:{token}@host/a"]
        )
        with onward.Run("run") as run:
            run.state.setdefault("arguments", sys.argv[1:])
            for _ in run.batches(Remote(range(4)), 2, steps=steps):
                run.log(command=" ".join(sys.argv))
            return run.state["arguments"]

    train(OLD, 2)

    assert train(NEW, 4) == sys.argv[1:]
    assert holding(OLD) == holding(NEW) == []


def test_secrets_in_the_state_that_have_no_source_are_as_the_script_sets_them():
    def train(secret, steps):
        with onward.Run("run") as run:
            run.state["config"] = config = {
                "password": secret[:6],
                "data": f"https://me:{secret}@host",
                "n": 1,
            }
            expected = dict(config)
            for _ in run.epochs(steps):
                for _ in run.batches(range(2), 2):
                    assert run.state["config"] == expected

    train(OLD, 1)
    train(NEW, 2)

    assert holding(OLD[:6]) == holding(NEW[:6]) == []


@dataclasses.dataclass
class Remote(Toy):
    api_token: str = ""
    source: str = ""
    login: SecretStr | None = None
    pin: str = dataclasses.field(default="", metadata={"secret": True})

    def export(self, folder):
        (folder / "about.txt").write_text(f"made with {self.api_token}")

    def sample(self, model):
        return {"request": f"GET {self.source}"}


@pytest.mark.slow
def test_the_trainer_stores_no_secret_and_goes_on_with_another():
    def train(secret, steps):
        task = Remote(
            api_token=secret,
            source=f"https://me:{secret}1@host",
            login=SecretStr(secret + "2"),
            pin=secret[:4],
        )
        return onward.train(task, dir="run", steps=steps, samples={"every": 2})

    train(OLD, 2)
    assert train(NEW, 4).step == 4
    cli("export", "run", "--out", "out")
    cli("fork", "run", "fork")
    cli("report", "run", "--out", "report.html")

    assert holding(OLD[:4]) == holding(NEW[:4]) == []
    assert not events("run", "change")
    assert onward.load("out")
    with pytest.raises(onward.OnwardError, match=r"add task\.api_token=VALUE"):
        onward.train("run")


def test_a_run_folder_takes_a_secret_from_its_variable_again(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", OLD)
    onward.train(Remote(api_token=OLD), dir="run", steps=2)
    monkeypatch.setenv("MY_TOKEN", NEW)

    assert onward.train("run", steps=4).step == 4
    assert Path("run/assets/about.txt").read_text() == "made with " + "*" * len(NEW)
    assert "api_token: '<hidden: $MY_TOKEN>'" in Path("run/config.yaml").read_text()
