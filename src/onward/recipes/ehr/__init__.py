"""Med-BERT: pre-training on patients' diagnosis codes, and fine-tuning for an outcome.

`events` (with `columns` and `cells`) or `pickles` reads a file into `histories`. `cohort` labels and splits
them. `blueprint` holds the vocabulary and the sizes, `examples` encodes, masks and pads, `objectives` scores,
and `task` joins the parts under `settings`.
"""

from onward.recipes.ehr.task import Ehr

__all__ = ["Ehr"]
