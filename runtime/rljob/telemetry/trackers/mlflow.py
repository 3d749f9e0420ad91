"""Sends a run to MLflow. The server chooses its id, so we find ours by a tag."""

import json
import os
import re

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run
from mlflow.utils.mlflow_tags import MLFLOW_LOGGED_ARTIFACTS

from rljob.telemetry.trackers.points import MetricPoint, leaves
from rljob.telemetry.trackers.tables import CompletionTable
from rljob.telemetry.trackers.worker import TABLE_NAME, FinalState, TrackedRun, Tracker

STATUS = {"Succeeded": "FINISHED", "Stopped": "KILLED", "Failed": "FAILED"}
DEFAULTS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",  # we try again ourselves, and tell the user meanwhile
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
PARAMETER_CHARACTERS = 500
LISTED_TABLES = 80
"""As many as fit in a tag."""


class MLflowTracker(Tracker):
    def __init__(self, run: TrackedRun) -> None:
        assert run.settings.mlflow
        os.environ.update(DEFAULTS | os.environ)
        self._client = MlflowClient(run.settings.mlflow.tracking_uri)
        theirs = self._find(run, run.settings.mlflow.experiment, run.settings.mlflow.name)
        super().__init__(run, theirs.data.tags)
        self._id = theirs.info.run_id
        self._listed = json.loads(theirs.data.tags.get(MLFLOW_LOGGED_ARTIFACTS, "[]"))
        self._client.update_run(self._id, "RUNNING")
        parameters = {
            re.sub(r"[^\w.-]", "_", ".".join(path))[:250]: _text(value)[:PARAMETER_CHARACTERS]
            for path, value in leaves(run.spec)
        }
        # A parameter cannot be changed: those of a job that was edited keep their first values.
        new = [Param(*item) for item in parameters.items() if item[0] not in theirs.data.params]
        self._client.log_batch(self._id, params=new, synchronous=True)

    def log(self, points: list[MetricPoint], mark: str) -> None:
        metrics = [
            Metric(name, value, round(1000 * point.time), point.step)
            for point in points
            for name, value in point.values.items()
        ]
        self._client.log_batch(self._id, metrics, synchronous=True)
        self._client.set_tag(self._id, mark, points[-1].time, synchronous=True)

    def log_table(self, table: CompletionTable, mark: str) -> None:
        """Write what MLflow's `log_table` would. That needs pandas, and adds to a repeated step."""
        path = f"{TABLE_NAME}/step-{table.step:06}.json"
        self._client.log_dict(self._id, {"columns": table.columns, "data": table.rows}, path)
        if (entry := {"path": path, "type": "table"}) not in self._listed:
            self._listed = [*self._listed, entry][-LISTED_TABLES:]
        for tag, value in (MLFLOW_LOGGED_ARTIFACTS, json.dumps(self._listed)), (mark, table.time):
            self._client.set_tag(self._id, tag, value, synchronous=True)

    def close(self, ending: FinalState) -> None:
        self._client.set_terminated(self._id, STATUS[ending])

    def _find(self, run: TrackedRun, experiment: str, name: str | None) -> Run:
        client = self._client
        known = client.get_experiment_by_name(experiment)
        where = known.experiment_id if known else client.create_experiment(experiment)
        for found in client.search_runs([where], f"tags.`rljob.id` = '{run.id}'"):
            return found
        started = round(1000 * run.started)
        return client.create_run(where, started, {"rljob.id": run.id}, name or run.name)


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)
