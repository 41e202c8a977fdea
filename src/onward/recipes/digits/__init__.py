"""scikit-learn's bundled digits: a run that needs no file and no network."""

from onward.recipes.digits.task import Digits

__all__ = ["Digits"]
