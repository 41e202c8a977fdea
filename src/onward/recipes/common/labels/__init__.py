"""From the label cells of a user's table to class ids."""

from onward.recipes.common.labels.cells import LabelColumn
from onward.recipes.common.labels.classes import Classes, Targets, class_names

__all__ = ["Classes", "LabelColumn", "Targets", "class_names"]
