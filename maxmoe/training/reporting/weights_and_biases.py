"""Sends a run's metrics and config to Weights & Biases, from a thread of its own, so that training never waits."""

import json
import logging
import os
import queue
import tempfile
import threading
import uuid
import zlib
from typing import Any

from maxmoe.config.sections.host import ReportingConfig
from maxmoe.io.errors import first_line
from maxmoe.io.paths import as_path, is_remote, read_if_present, write_bytes
from maxmoe.training.reporting.metrics import Tracker, without_lists

logger = logging.getLogger(__name__)

_SECONDS_TO_UPLOAD = 20  # At the end of a run. What is left then stays on disk, for `wandb sync`.
_SECONDS_TO_START = 20
_SECONDS_TO_END = 50
_MOST_WAITING_RECORDS = 100_000
# The library would otherwise send the command line, the console's output and the code, any of which may hold a secret.
_PRIVATE: dict[str, Any] = {
    "console": "off",
    "disable_git": True,
    "save_code": False,
    "x_disable_meta": True,
    "x_save_requirements": False,
}


class WandbRun(Tracker):
    """The tracker that sends to Weights & Biases. `keys` holds the values of the run's whole config."""

    def __init__(self, settings: ReportingConfig, run_folder: str, first_step: int, keys: dict[str, Any]) -> None:
        self._settings = settings
        self._run_folder = run_folder
        self._keys = keys
        self._id = _run_id(run_folder, first_step, keys)
        self._records: queue.SimpleQueue[tuple[int, dict[str, float]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="wandb", daemon=True)
        self._thread.start()

    def log_scalars(self, step: int, scalars: dict[str, Any]) -> None:
        if self._thread.is_alive() and self._records.qsize() < _MOST_WAITING_RECORDS:
            self._records.put((step, without_lists(scalars)))

    def close(self) -> None:
        self._records.put(None)
        self._thread.join(_SECONDS_TO_END)
        if self._thread.is_alive():
            logger.warning("Weights & Biases does not answer, so it may lack this run's last metrics.")

    def _run(self) -> None:
        try:
            self._send_all()
        except Exception as error:
            logger.warning("Weights & Biases has failed, and training goes on without it: %s", first_line(error))

    def _send_all(self) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        try:
            run = self._start(wandb)
            for step, scalars in iter(self._records.get, None):
                run.log(scalars, step=step)
            run.finish()
        finally:
            _end_service(wandb)

    def _start(self, wandb: Any) -> Any:
        """Starts or resumes the W&B run. If the server cannot be reached, it starts an offline one."""
        folder = tempfile.gettempdir() if is_remote(self._run_folder) else os.fspath(as_path(self._run_folder))
        options = {
            "project": self._settings.wandb_project_name or None,
            "name": self._settings.wandb_run_name or os.path.basename(self._run_folder),
            "id": self._id,
            "dir": folder,
            "config": self._keys,
            "reinit": "create_new",
            "settings": wandb.Settings(
                **_PRIVATE, silent=True, init_timeout=_SECONDS_TO_START, finish_timeout=_SECONDS_TO_UPLOAD
            ),
        }
        if wandb.setup().settings.mode in ("offline", "dryrun", "disabled"):
            return wandb.init(**options)
        try:
            # `init` would ask for a key on the terminal, in the middle of the run's own output.
            if not wandb.login(prompt=False, verify=False):
                raise PermissionError("there is no API key, which `wandb login` or WANDB_API_KEY gives")
            run = wandb.init(**options, resume="allow")
            logger.info("Weights & Biases: %s", run.url)
            return run
        except Exception as error:
            logger.warning(
                "Weights & Biases cannot be reached (%s). Its metrics stay in %s, for `wandb sync`.",
                *(first_line(error), os.path.join(folder, "wandb")),
            )
        _end_service(wandb)  # The failed start still holds the run's id.
        return wandb.init(**options, mode="offline")


def _end_service(wandb: Any) -> None:
    """Ends the library's process and thread, unless a caller of `fit` has a run of its own there."""
    if wandb.run is None:
        wandb.teardown()


def _run_id(run_folder: str, first_step: int, keys: dict[str, Any]) -> str:
    """Returns the W&B id of the run. It is stored in the run's folder, so a restart keeps it.

    A run that starts over with other settings gets a new id, since the server drops steps that it has had already.
    """
    path = as_path(run_folder) / "wandb_id"
    settings = f"{zlib.crc32(json.dumps(keys).encode()):08x}"
    run_id, _, first_settings = (read_if_present(path) or b"").decode(errors="ignore").strip().partition(" ")
    if not run_id or (not first_step and settings != first_settings):
        run_id = uuid.uuid4().hex[:16]
        write_bytes(path, f"{run_id} {settings}".encode())
    return run_id
