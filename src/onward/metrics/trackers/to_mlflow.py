"""Sends metrics to MLflow, which its own environment variables set up."""

import json
import os
import re
import time
from typing import Any

from mlflow.entities import Metric, Param, RunTag
from mlflow.tracking import MlflowClient

_STATUSES = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_ID_TAG = "onward.id"
_LONGEST_NAME, _LONGEST_VALUE = 240, 500


class Tracker:
    """Finds or creates the MLflow run, and sends it the steps that the server does not have yet."""

    def __init__(self, id: str, name: str, settings: dict[str, Any]) -> None:
        # By itself the client would try for minutes, and the caller tries again in any case.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        self._client = client = MlflowClient()
        experiment = os.environ.get("MLFLOW_EXPERIMENT_ID") or self._experiment()
        found = client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{id}'", max_results=1)
        run = found[0] if found else client.create_run(experiment, tags={_ID_TAG: id}, run_name=name)
        self._id = run.info.run_id
        client.update_run(self._id, status="RUNNING")
        # The public `metrics` gives the latest values without their steps.
        self._latest = {
            metric.key: (metric.step, repr(metric.value)) for metric in run.data.to_proto().metrics
        }
        self._sent: dict[str, tuple[int, int]] = {}

        values = {_as_key(key): _as_text(value) for key, value in settings.items()}
        known = run.data.params
        params = [Param(key, value) for key, value in values.items() if key not in known]
        # A parameter cannot be changed.
        tags = [RunTag(f"now.{key}", v) for key, v in values.items() if known.get(key, v) != v]
        client.log_batch(self._id, params=params, tags=tags)

    def send(self, rows: list[tuple[int, dict[str, float]]]) -> None:
        metrics, now = [], int(time.time() * 1000)
        for step, values in rows:
            for name, value in values.items():
                latest = self._latest.get(key := _as_key(name))
                if latest is None or step > latest[0]:
                    # Of several values at one step, the server takes the one with the later time as latest.
                    earlier_step, earlier_time = self._sent.get(key, (-1, 0))
                    self._sent[key] = step, max(now, earlier_time + 1) if step == earlier_step else now
                    metrics.append(Metric(key, value, self._sent[key][1], step))
                elif latest == (step, repr(value)):  # whatever follows is new, also at this step
                    del self._latest[key]
        self._client.log_batch(self._id, metrics=metrics)

    def end(self, ending: str) -> None:
        self._client.set_terminated(self._id, _STATUSES[ending])

    def _experiment(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "onward")
        found = self._client.get_experiment_by_name(name)
        return str(found.experiment_id if found else self._client.create_experiment(name))


def _as_key(name: str) -> str:
    """Make a name valid. MLflow refuses a whole batch for one that is no plain relative path."""
    parts = re.sub(r"[^\w./ -]", "_", name)[:_LONGEST_NAME].split("/")
    return "/".join(part if part.strip(".") and not part.startswith("..") else f"_{part}" for part in parts)


def _as_text(value: Any) -> str:
    return (value if isinstance(value, str) else json.dumps(value))[:_LONGEST_VALUE]
