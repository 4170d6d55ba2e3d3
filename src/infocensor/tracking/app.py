"""MLflow's server as `infocensor ui` runs it: its UI opens on the pages for model training.

A browser that has not been there before would otherwise get the pages for language models as soon
as it follows a link to a run. MLflow has no setting for that.
"""

from flask import Response, request
from mlflow.server import app as flask_app
from mlflow.server.fastapi_app import app

__all__ = ["app"]

# The UI keeps these in the browser's storage. A user's own choice stays.
_DEFAULTS = """<script>
localStorage["mlflow.workflowType_v1"] ??= '"machine_learning"';
localStorage["mlflow.assistant.fab.autoOpenedOnFirstLoad_v1"] ??= "true";
</script>"""


@flask_app.after_request
def _with_defaults(response: Response) -> Response:
    if request.path == "/" and response.status_code == 200:
        response.direct_passthrough = False
        page = response.get_data(as_text=True)
        response.set_data(page.replace("<head>", f"<head>{_DEFAULTS}", 1))
    return response
