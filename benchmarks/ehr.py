"""Pre-trains Med-BERT on Synthea, and fine-tunes it beside a model from scratch and logistic regression.

ONWARD_DATA=data python benchmarks/ehr.py runs/ehr-benchmark
"""

import statistics
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import yaml
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, roc_auc_score

import onward
from onward.recipes.ehr import Ehr

EXAMPLES = Path(__file__).parents[1] / "examples"
SEEDS = range(5)


def logistic_regression(run: Path) -> dict[str, float]:
    """On which codes each history holds, with the patients, histories and labels of that run."""
    settings = yaml.safe_load((run / "config.yaml").read_text())["task"]
    task = Ehr(train=settings["train"], outcome=settings["outcome"], pretrained=settings["pretrained"])
    size = task.model().config.vocab_size

    def table(split: str) -> tuple[np.ndarray, np.ndarray]:
        examples = task.data(split)
        rows = [examples[index] for index in range(len(examples))]
        present = np.array([np.bincount(row["codes"], minlength=size) > 0 for row in rows])
        labels = np.array([row["label"] for row in rows])
        print(f"{split}: {len(labels)} patients, {labels.sum()} with the outcome")
        return present, labels

    model, (present, labels) = LogisticRegression().fit(*table("train")), table("test")
    scores = model.decision_function(present)
    return {"roc_auc": roc_auc_score(labels, scores), "pr_auc": average_precision_score(labels, scores)}


def main(folder: Path) -> None:
    sizes = yaml.safe_load((EXAMPLES / "ehr.yaml").read_text())["task"]
    sizes = {name: sizes[name] for name in ("layers", "heads", "width", "feed_forward")}
    results = defaultdict(list)
    for seed in SEEDS:
        runs = {
            "pre-training": ("ehr.yaml", {}),
            "fine-tuned": ("ehr-outcome.yaml", {"pretrained": str(folder / f"pre-training-{seed}")}),
            "from-scratch": ("ehr-outcome.yaml", {"pretrained": None, **sizes}),
        }
        for name, (config, task) in runs.items():
            run = folder / f"{name}-{seed}"
            result = onward.train(EXAMPLES / config, task=task, dir=run, seed=seed, threads=1)
            for score, value in result.scores["test"].items():
                if score.endswith(("accuracy", "baseline", "auc")):
                    results[name, score].append(value)
    for score, value in logistic_regression(folder / "fine-tuned-0").items():
        results["logistic regression", score].append(value)

    print("| run | score on the test patients | mean | standard deviation | by seed |\n|---|---|---|---|---|")
    for (name, score), values in results.items():
        spread = f"{statistics.stdev(values):.3f}" if len(values) > 1 else ""
        each = " ".join(f"{value:.3f}" for value in values)
        print(f"| {name} | {score} | {statistics.mean(values):.3f} | {spread} | {each} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
