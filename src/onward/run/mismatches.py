"""Compares a step with its witness, and words the refusal if they differ."""

from collections.abc import Collection
from typing import Literal, NamedTuple

from onward.checkpoint.discovery.pieces import Lost
from onward.checkpoint.identity import table
from onward.checkpoint.witness import Observation

ARGUMENTS = "(arguments)"
_SHOWN = 6


class Mismatch(NamedTuple):
    """A step that has come out otherwise than before."""

    step: int
    kind: Literal["batch", "weights"]
    parts: list[str]
    values: dict[str, tuple[str, str]]
    """The logged and found values that differ, as they were and are."""
    is_beyond_rounding: bool

    @property
    def what(self) -> str:
        return f"step {self.step} gives another {'batch' if self.kind == 'batch' else self.parts[0]}"

    def refusal(
        self, folder: object, start: int, edited: list[str], lost: Collection[Lost], unseen: list[str]
    ) -> str:
        causes = [f"{each}. {each.cure}".strip() for each in lost if each.is_sure]
        causes += [f"{name} has been edited since." for name in edited if name != ARGUMENTS]
        if self.kind == "batch":
            causes.append(
                "The data has changed, or is read in another order (from a set, or a directory listing)."
            )
            causes.append(
                "The top of the epoch chooses the data with the model, whose weights have moved on since. "
                "Choose it at the end of the epoch before."
            )
        causes += ["The command has other arguments than before."] * (ARGUMENTS in edited)
        causes += [f"{each}." for each in lost if not each.is_sure]
        if not causes:
            causes += [f"`{name}` may hold state that cannot be seen." for name in unseen[:2]]
            causes.append(
                "A setting or a file has changed, or the step depends on a clock or an unseeded generator."
            )
        first = (
            "its batch is"
            if self.kind == "batch"
            else f"after it, {' and '.join(self.parts)} {'is' if len(self.parts) == 1 else 'are'}"
        )
        shown = {name: pair for name, pair in self.values.items() if "#" not in "".join(pair)}
        others = [f"  {name} differs too.\n" for name in self.values if name not in shown]
        evidence = table(dict(list(shown.items())[:_SHOWN]), ("value", "was", "now")) + "\n" if shown else ""
        evidence += "".join(others[:_SHOWN])
        return (
            f"{folder} cannot resume from step {start}: step {self.step} was computed again, and {first} "
            f"not as before.\n\n{evidence}{chr(10) * bool(evidence)}The likeliest cause first:\n"
            + "".join(f"  {cause}\n" for cause in causes[:_SHOWN])
            + "\nThe checkpoints and the log are as they were. Put back what has changed, train in another "
            "folder, or add\n--accept-changes (accept_changes=True in Python) to go on, no longer bit-exact."
        )


def compare(step: int, was: Observation, now: Observation, is_due: bool) -> tuple[Mismatch | None, list[str]]:
    """Return the mismatch, if any, and else what differs without harm. `is_due` says if equal bytes are."""
    values = {
        name.partition("\n")[0]: (was.values[name], text)
        for name, text in reversed(now.values.items())
        if was.values.get(name, text) != text
    }
    pairs = [(was.batches[index], batch) for index, batch in now.batches.items() if index in was.batches]
    is_other_batch = any(a.digest != b.digest for a, b in pairs)
    is_far = len(was.batches) == len(now.batches) and any(a.is_far_from(b) for a, b in pairs)
    before, after = was.state or {}, now.state or {}
    parts = [name for name, digest in after.items() if before.get(name, digest) != digest]
    # A batch may carry what training does not use, such as a file's path.
    is_proved = bool(before and after and was.has_moved and not parts)
    if is_other_batch and not is_proved and (is_due or is_far or not parts):
        return Mismatch(step, "batch", parts, values, is_far), []
    if parts:
        return Mismatch(step, "weights", parts, values, is_beyond_rounding=False), []
    return None, ["the batch"] * is_other_batch + list(values)
