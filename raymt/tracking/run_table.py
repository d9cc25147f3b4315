"""The columns of MLflow's table of runs, stored as a shared view of the experiment."""

import json
from contextlib import suppress

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

VIEW_KEY = "raymt"  # the value of `viewStateShareKey` in a link to the view

_VIEW_TAG = f"mlflow.sharedViewState.{VIEW_KEY}"
_COLUMN_WIDTHS = {  # in pixels, so that the headers are not cut
    "tags.`architecture`": 100,
    "params.`languages`": 150,
    "metrics.`test/bleu/mean_supervised`": 200,
    "metrics.`test/bleu/mean_zero-shot`": 190,
    "metrics.`final_valid/bleu/mean_supervised`": 240,
    "metrics.`final_valid/bleu/mean_zero-shot`": 230,
    "metrics.`valid/bleu`": 100,
    "tags.`kind`": 100,
}


def save_table_view(client: MlflowClient, experiment_id: str) -> bool:
    """Store the view unless the experiment has it. Return False if the store refuses."""
    with suppress(MlflowException):
        if _VIEW_TAG not in client.get_experiment(experiment_id).tags:
            columns = list(_COLUMN_WIDTHS)
            state = {
                "selectedColumns": columns,
                "columnOrder": columns,
                "columnWidths": _COLUMN_WIDTHS,
            }
            client.set_experiment_tag(experiment_id, _VIEW_TAG, json.dumps(state))
        return True
    return False
