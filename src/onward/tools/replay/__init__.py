"""Computes one step of a run again, in a scratch folder, and shows what happened in it.

`replay` chooses the checkpoint and compares the losses with the log. `retrainer` trains up to the step,
`examples` looks at its batch, and `findings` holds and prints the result.
"""

from onward.tools.replay.replay import replay_step

__all__ = ["replay_step"]
