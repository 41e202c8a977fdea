"""Kills and edits random training scripts, and compares each with an undisturbed twin.

python benchmarks/random_scripts.py [COUNT [FIRST_SEED]]

The files of a script that ends otherwise than it should are kept, and their place is printed.
"""

import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from script_generator import trials


def main(count: int = 600, first: int = 0) -> None:
    table: Counter[tuple[str, str]] = Counter()
    faults = resumes = 0
    for seed in range(first, first + count):
        root = Path(tempfile.mkdtemp(prefix=f"script-{seed}-"))
        judgement = trials.judge(trials.draw_trial(seed), root)
        table[judgement.group, judgement.verdict] += 1
        resumes += judgement.resumes
        print(f"seed {seed}, {judgement.group}: {judgement.verdict}", flush=True)
        if judgement.is_allowed:
            shutil.rmtree(root)
        else:
            faults += 1
            print(f"{root}\n{judgement.details}", flush=True)
    print("", "scripts with", *trials.VERDICTS, "", sep=" | ")
    print(" |" + "---|" * (len(trials.VERDICTS) + 1))
    for group in trials.GROUPS:
        print("", group, *(table[group, verdict] for verdict in trials.VERDICTS), "", sep=" | ")
    unharmed = Counter({key: number for key, number in table.items() if key[0] != trials.HARMFUL_EDIT})
    exact = sum(number for (_, verdict), number in unharmed.items() if verdict == trials.EXACT)
    print(
        f"{count} scripts, {resumes} resumes. Exact, without a harmful edit: {exact} of {unharmed.total()}."
    )
    sys.exit(bool(faults))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
