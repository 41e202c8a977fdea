"""Records the state of `random` when `onward` is imported, before the script can seed it.

Unlike torch and NumPy, that module keeps no sign of having been seeded.
"""

import os
import random

random_state = random.getstate()


def _note_fork() -> None:
    global random_state
    random_state = random.getstate()  # which the fork has just seeded afresh


os.register_at_fork(after_in_child=_note_fork)
