"""Saves each cell's fitted models and counts as `model.bin`."""

from pathlib import Path

from harness import Experiment, HarnessError, RunComponents, log, open_atomic, plugin

from .._storage.model_file import MODEL_FILE_NAME, FittedModel, write_model


@plugin("output")
def save_model(components: RunComponents, experiment: Experiment, directory: Path) -> None:
    try:
        components.registry.require_plugin_files("saving a model")
    except HarnessError as error:
        log.warning("the results are stored without the model: %s", error)
        return
    with open_atomic(directory / MODEL_FILE_NAME) as file:
        write_model(file, FittedModel.from_experiment(components, experiment))
