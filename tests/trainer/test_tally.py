import math

from onward.trainer.evaluation import Scored, means


def test_a_term_that_counts_nothing_has_no_mean_and_a_loss_of_only_such_terms_is_nan():
    some = means(
        [Scored({"a": (6.0, 2), "b": (0.0, 0)}, {}, {}), Scored({"a": (0.0, 0), "b": (0.0, 0)}, {}, {})]
    )

    assert (some["loss"], some["a"]) == (3, 3) and math.isnan(some["b"])
    assert math.isnan(means([Scored({"a": (0.0, 0)}, {}, {})])["loss"])
