"""Computes one step of a run again, in a scratch folder, and shows what happened in it.

`replay` chooses the checkpoint and compares the losses with the log. `callback` trains up to the step,
`examples` looks at its batch, and `findings` holds and prints the result. For a loop of the user's own,
`script` starts their command instead, and `script_findings` has the result.
"""

from onward.tools.replay.replay import replay_step

__all__ = ["replay_step"]
