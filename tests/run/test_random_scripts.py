"""A few of the random scripts that benchmarks/random_scripts.py runs by the hundred."""

import pytest

from script_generator import trials
from script_generator.trials import EXACT, HARMFUL_EDIT, HARMLESS_EDIT, REFUSED, UNEDITED


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "group", "verdict"),
    [
        (10113, HARMFUL_EDIT, REFUSED),  # of a first value that is handed to a function
        (10357, UNEDITED, EXACT),  # with gradients that gather before an optimizer has them
        (10271, UNEDITED, EXACT),
        (10384, HARMFUL_EDIT, REFUSED),
        (10387, HARMLESS_EDIT, EXACT),
        (10389, HARMLESS_EDIT, EXACT),
        (10393, HARMLESS_EDIT, EXACT),
    ],
)
def test_a_random_script_resumes_exactly_or_is_refused(seed, group, verdict, tmp_path):
    judgement = trials.judge(trials.draw_trial(seed), tmp_path)

    assert (judgement.group, judgement.verdict) == (group, verdict), judgement.details
    assert judgement.resumes
