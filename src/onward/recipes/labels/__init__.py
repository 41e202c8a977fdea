"""From the label cells of a user's table to class ids."""

from onward.recipes.labels.classes import Classes, LabelColumn, Targets

__all__ = ["Classes", "LabelColumn", "Targets"]
