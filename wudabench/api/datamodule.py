"""The DataModule that `wudabench.make_datamodule` returns."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from pytorch_lightning import LightningDataModule, Trainer
from pytorch_lightning.trainer.states import TrainerFn
from torch import Tensor

from wudabench.api.grid import require_data
from wudabench.data.cohorts import GroundTruth, load_cohort
from wudabench.data.datamodule import PASS_BATCH_SIZE, SourceBatch, TargetBatch, WudaDataModule
from wudabench.recipes.methods import DATA_SETTINGS, ResolvedMethod
from wudabench.recipes.runs import Run
from wudabench.recipes.tasks import NO_NOISE

# A method can reach its DataModule, which therefore must not refer to the true labels.
ground_truths: WeakKeyDictionary["RunDataModule", GroundTruth] = WeakKeyDictionary()


class RunDataModule(WudaDataModule):
    """One run's inputs and noisy source labels, for a Lightning `Trainer`. It has no true label.

    Create it with `wudabench.make_datamodule`. It serves any number of methods in turn, and loads
    its samples again for one whose recipe encodes them differently.
    """

    def __init__(
        self, run: Run, overrides: dict[str, Any], on_attach: Callable[[Trainer], None]
    ) -> None:
        LightningDataModule.__init__(self)
        self._run = run
        self._overrides = overrides
        self._on_attach = on_attach
        self._data_definition: list[Any] = []
        self.select_setup(run.setup)

    @property
    def trainer(self) -> Trainer | None:
        return self._trainer

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        # Every hook comes after Lightning has validated the module and defaulted `max_epochs`.
        self._trainer = trainer
        if trainer and self in ground_truths:  # A first stage trains on a copy, which is not.
            self._on_attach(trainer)

    def select_setup(self, setup: ResolvedMethod) -> None:
        """Serve the samples and the settings of the method `setup`. @private"""
        trains_on = setup.method.trains_on
        definition = [trains_on, *(getattr(setup.settings, name) for name in DATA_SETTINGS)]
        if definition != self._data_definition:
            noise = self._run.noise if trains_on == "noisy-source" else NO_NOISE
            runs = require_data([replace(self._run, setup=setup, noise=noise)])
            data, ground_truths[self] = load_cohort(runs)
            data.move_to(torch.device("cpu"))
            for name in vars(data).keys() - vars(LightningDataModule()).keys():
                setattr(self, name, getattr(data, name))
            self._data_definition = definition
        self.settings = setup.settings

    def val_dataloader(self) -> Any:
        """Return `SourceBatch`es of the source's held-out samples, with noisy labels.

        Without held-out samples they are of the training samples. During `Trainer.fit` there are
        none, as in a sweep.
        """
        state = self.trainer and self.trainer.state
        if state and state.fn == TrainerFn.FITTING and not state.stopped:
            return []
        indices = ground_truths[self].held_out_indices
        labels = ground_truths[self].held_out_labels
        if not indices.numel():
            indices, labels = self.source.rows, self.source.labels
        return _SplitLoader(
            self, indices, lambda inputs, rows: SourceBatch(inputs, labels.to(rows)[0, rows], rows)
        )

    def test_dataloader(self) -> Any:
        """Return `TargetBatch`es of the target samples that are scored. They have no labels."""
        return _SplitLoader(self, ground_truths[self].test_indices, TargetBatch)

    def predict_dataloader(self) -> Any:
        """Return the inputs [sample, …] of `test_dataloader`'s batches."""
        return _SplitLoader(self, ground_truths[self].test_indices, lambda inputs, rows: inputs)


class _SplitLoader:
    """Yields `make_batch(inputs, rows)` for the samples of `data` at `indices` [1, sample]."""

    def __init__(
        self, data: WudaDataModule, indices: Tensor, make_batch: Callable[[Tensor, Tensor], Any]
    ) -> None:
        self.data = data
        self.indices = indices
        self.make_batch = make_batch
        self.rows_by_batch = torch.arange(indices.shape[1]).split(PASS_BATCH_SIZE)

    def __len__(self) -> int:
        return len(self.rows_by_batch)

    def __iter__(self) -> Iterator[Any]:
        for rows in self.rows_by_batch:
            inputs = self.data.gather_dense(self.indices[:, rows])
            yield self.make_batch(inputs, rows.to(inputs.device))
