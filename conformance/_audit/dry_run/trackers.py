"""Keeping a dry run out of the user's experiment trackers."""

from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlsplit

_OFF = {"WANDB_MODE": "disabled", "COMET_AUTO_LOG_DISABLE": "1", "COMET_START_ONLINE": "0"}
_ON_MLFLOW_SERVER = ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID", "MLFLOW_REGISTRY_URI")


def without_trackers(environment: Mapping[str, str], scratch: Path) -> dict[str, str]:
    """MLflow cannot be turned off, so a store in `scratch` replaces any that is not a file."""
    found = {**environment, **_OFF}
    uri = found.get("MLFLOW_TRACKING_URI", "")
    if uri == "databricks" or urlsplit(uri).scheme not in ("", "file", "sqlite"):
        found = {name: value for name, value in found.items() if name not in _ON_MLFLOW_SERVER}
        found["MLFLOW_TRACKING_URI"] = (scratch / "mlruns").as_uri()
        found["MLFLOW_ALLOW_FILE_STORE"] = "true"
    return found
