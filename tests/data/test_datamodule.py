"""The DataModule's passes over a domain, and its batches for a plain LightningModule."""

import numpy as np
import torch

from tests.helpers import CPU, make_smoke_runs
from wudabench.data import datamodule
from wudabench.data.cohorts import load_cohort


def test_source_inputs_yields_each_sample_in_order_with_its_noisy_label(monkeypatch):
    monkeypatch.setattr(datamodule, "PASS_BATCH_SIZE", 50)
    data, ground_truth = load_cohort(make_smoke_runs("dann", noise="S45"))
    data.move_to(CPU)
    batches = list(data.source_inputs())
    inputs, labels, rows = map(torch.cat, zip(*batches))
    assert len(batches) > 1
    np.testing.assert_array_equal(inputs, data.host_rows(0)[0].toarray())
    assert torch.equal(rows, torch.arange(data.sizes[0]))
    assert torch.equal(labels, data.source.labels[0])
    assert not torch.equal(labels, ground_truth.source_labels[0])


def test_training_batches_of_sparse_data_hold_the_samples_at_their_rows(monkeypatch):
    monkeypatch.setattr(datamodule, "SPARSE_BLOCK_SIZE", 30)
    data, _ = load_cohort(make_smoke_runs("dann"))
    data.move_to(CPU)
    batches = list(datamodule.DomainBatchLoader(data, lambda: 0))
    assert len(batches) == data.settings.iterations
    for batch in batches:
        for half, matrix in zip(batch, data.host_rows(0)):
            np.testing.assert_array_equal(half.inputs, matrix.toarray()[half.rows], strict=True)
