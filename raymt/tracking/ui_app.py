"""MLflow's server as the `mlflow.app` plugin `raymt`, whose pages default to model training.

MLflow's own default is its GenAI view. A link's `workflowType` is lost at the first click, and the
lasting choice is only in the browser's local storage, so a script in the page has to set it.
"""

from pathlib import Path
from typing import Any

from flask import request
from mlflow.server import app
from mlflow.server.fastapi_app import create_fastapi_app

_SCRIPT = """<script>localStorage["mlflow.workflowType_v1"] ??= '"machine_learning"'</script>"""


def create_app() -> Any:
    """Return MLflow's ASGI application, with the script in its index page."""
    app.before_request(_serve_index)
    return create_fastapi_app()


def _serve_index() -> str | None:
    if request.path != "/":
        return None
    page = Path(app.static_folder, "index.html").read_text(encoding="utf-8")
    return page.replace("</head>", f"{_SCRIPT}</head>", 1)
