"""Obtaining a run's weights and features without changing its stored result."""

import logging
import shutil

from wudabench.engine.saved_runs import has_diagnostics
from wudabench.errors import UserError
from wudabench.recipes.runs import Run
from wudabench.results import Result
from wudabench.store import ResultStore, format_failures
from wudabench.sweep.runner import run_locally
from wudabench.utils.filesystem import lock_path

log = logging.getLogger("wudabench")


class RunCrashedError(UserError):
    """The run to be analysed crashed in training."""


def keep_run(run: Run, store: ResultStore, device: str) -> Result:
    """Train `run` on `device` unless `store` has kept it, and return its result in `store`.

    Training uses a nested store, in which it resumes if it is interrupted. Only the weights are
    moved to `store`, and the result if `store` has none with an accuracy.
    """
    weights_path = store.get_weights_path(run.key)
    result = store.get(run.key)
    if not (result and result.is_scored and has_diagnostics(weights_path)):
        nested_store = ResultStore(store.directory / "analysis" / run.key, saves_weights=True)
        nested_store.stage_directory = store.stage_directory
        log.info("Training %s, because its weights and features are not kept", run)
        with lock_path(nested_store.directory):
            (trained,) = run_locally([run], nested_store, device, workers=1).results
            if not trained.is_scored:
                shutil.rmtree(nested_store.directory)
                raise RunCrashedError(format_failures([trained])[0])
            result = store.get(run.key, warn_if_corrupt=False)
            if not (result and result.is_scored):
                store.put(trained)
                result = trained
            weights_path.parent.mkdir(exist_ok=True)
            shutil.move(nested_store.get_weights_path(run.key), weights_path)
            shutil.rmtree(nested_store.directory)
    store.record_request([result])
    return result
