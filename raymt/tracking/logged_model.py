"""Log a finished run's model in MLflow, and register it.

Each step first looks for its own result, so repeating the command after a failure finishes the
work, and repeating it after a success changes nothing.
"""

import logging
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from raymt.config.addresses import Address, is_address, parse_address, parse_registration
from raymt.config.schema import TrackingSettings
from raymt.environment import environment
from raymt.errors import RaymtError, without_secrets
from raymt.files import file_hash
from raymt.storage.history import card_files
from raymt.storage.model_card import CARD
from raymt.storage.model_folder import MANIFEST, StoredModel
from raymt.storage.run_folder import RunFolder
from raymt.tracking.registry import get_transfer_environment
from raymt.tracking.session import escaped, mlflow_environment, summary_of, tracking_uri

log = logging.getLogger(__name__)

_RUN_TAGS = ("kind", "architecture", "base_model", "base_run", "base_version")  # a model gets too
_KEY = "raymt.manifest"  # the tag with the hash of the manifest, which covers `decode` too


def log_model(settings: TrackingSettings, run: Path) -> None:
    """Log and register a finished run's model, as far as its `tracking` settings ask for that."""
    if not settings.enabled or not (settings.log_model or settings.register):
        return
    uri, model = tracking_uri(settings, run), StoredModel(run)
    model.verify()
    upload_environment = get_transfer_environment()  # before the default timeout hides the user's
    try:
        with mlflow_environment():
            _Publisher(uri, run, model, upload_environment).publish(settings.register)
    except Exception as error:
        action = "registered" if settings.register else "logged"
        raise RaymtError(
            f"The run has finished, and its model is in {model.folder}. But it could not be "
            f"{action} in MLflow at {uri}: {summary_of(error).rstrip('.')}. Repeat the command to "
            "try again."
        ) from None


class _Publisher:
    def __init__(
        self, uri: str, run: Path, model: StoredModel, upload_environment: dict[str, str]
    ) -> None:
        from mlflow import MlflowClient  # MLflow reads its settings on import

        self._upload_environment = upload_environment
        state = RunFolder(run).tracking_state()
        if state.get("uri") != without_secrets(uri) or "run_id" not in state:
            raise ConnectionError("the run has not reached it")
        self._client, self._model = MlflowClient(escaped(uri)), model
        found = self._client.get_run(state["run_id"])
        if found.data.tags.get("model") != model.id:
            raise ConnectionError("it lacks the end of the run")
        self._run, self._experiment = found.info.run_id, found.info.experiment_id
        self._tags = {key: found.data.tags[key] for key in _RUN_TAGS if key in found.data.tags}
        self._tags |= {"model": model.id, "languages": ",".join(model.languages)[:5000]}
        self._tags[_KEY] = file_hash(model.folder / MANIFEST)

    def publish(self, registration: str | None) -> None:
        logged = self._logged_model()
        address = Address(logged.model_id)
        if registration:
            address = self._register(logged, parse_registration(registration))
        log.info("The model is in MLflow as %s", address)

    def _logged_model(self) -> Any:
        """Return the run's logged model with this manifest, and upload it if need be."""
        from mlflow.entities import LoggedModelOutput

        client = self._client
        found = client.search_logged_models(
            [self._experiment],
            f"source_run_id = '{self._run}' AND tags.`{_KEY}` = '{self._tags[_KEY]}'",
        )
        logged = found[0] if found else None
        logged = logged or client.create_logged_model(
            self._experiment, "model", self._run, self._tags
        )
        if str(logged.status) != "READY":
            self._upload(logged)
            if logged.model_id not in self._outputs():
                client.log_outputs(self._run, [LoggedModelOutput(logged.model_id, step=0)])
            self._link_base()
            client.finalize_logged_model(logged.model_id, "READY")
        return logged

    def _outputs(self) -> list[str]:
        outputs = self._client.get_run(self._run).outputs
        return [output.model_id for output in outputs.model_outputs] if outputs else []

    def _upload(self, logged: Any) -> None:
        """Upload the model's files and its card, even if edited, and no others in its folder."""
        from mlflow.models import Model

        from raymt.tracking.pyfunc import save_pyfunc

        log.info("Uploading the model to MLflow")
        folder = self._model.folder
        cards = {*card_files(folder), *([Path(CARD)] if (folder / CARD).is_file() else [])}
        with tempfile.TemporaryDirectory(prefix="raymt-model-") as scratch:
            own, saved = Path(scratch, "model"), Path(scratch, "saved")
            for file in (Path(MANIFEST), *self._model.manifest.files, *cards):
                (own / file).parent.mkdir(parents=True, exist_ok=True)
                (own / file).symlink_to(folder / file)
            save_pyfunc(StoredModel(own), saved, Model(run_id=self._run, model_id=logged.model_id))
            with environment(self._upload_environment):
                self._client.log_model_artifacts(logged.model_id, str(saved))

    def _link_base(self) -> None:
        """List the base's logged model among the run's inputs, if it is in this store."""
        from mlflow.entities import LoggedModelInput
        from mlflow.exceptions import MlflowException

        if is_address(given := self._tags.get("base_version", "")):
            base = parse_address(given)
            with suppress(MlflowException):  # it has been deleted since
                logged = base.name
                if base.version:
                    version = self._client.get_model_version(base.name, base.version)
                    logged = version.model_id or version.tags.get("logged_model")
                if logged:
                    self._client.log_inputs(self._run, models=[LoggedModelInput(logged)])

    def _find_version(self, name: str, model_id: str) -> Any:
        """Return the version of a registered model that has this logged model, or None.

        Databricks can filter only by name, and its search results have no tags.
        """
        page_token = None
        while True:
            page = self._client.search_model_versions(f"name = '{name}'", page_token=page_token)
            for result in page:
                if result.run_id == self._run:
                    version = self._client.get_model_version(name, result.version)
                    if version.tags.get("logged_model") == model_id:
                        return version
            if not (page_token := page.token):
                return None

    def _register(self, logged: Any, wanted: Address) -> Address:
        """Make the logged model a version of the wanted name, and give it the alias."""
        from mlflow.exceptions import MlflowException

        client, name = self._client, wanted.name
        try:
            client.create_registered_model(name)
        except MlflowException as error:
            if error.error_code not in ("RESOURCE_ALREADY_EXISTS", "ALREADY_EXISTS"):
                raise
        # With a models:/ source, a SQL store would look in the process's default store.
        version = self._find_version(name, logged.model_id) or client.create_model_version(
            name,
            logged.artifact_location,
            self._run,
            self._tags | {"logged_model": logged.model_id},
            model_id=logged.model_id,
        )
        address = Address(name, str(version.version))
        client.set_tag(self._run, "version", str(address))
        # An alias is given once, so that repeating the command cannot undo a rollback.
        if wanted.alias and (given := f"raymt.alias.{wanted.alias}") not in version.tags:
            client.set_registered_model_alias(name, wanted.alias, address.version)
            client.set_model_version_tag(name, address.version, given, "given")
            log.info("%s now means version %s", wanted, address.version)
        elif wanted.alias:
            holder = client.get_registered_model(name).aliases.get(wanted.alias)
            if str(holder) != address.version:
                log.warning(
                    "%s was taken off version %s in MLflow, and stays as it is. To move it back, "
                    "use MLflow's page or its set_registered_model_alias.",
                    wanted,
                    address.version,
                )
        return address
