"""Writing, validating and scheduling checkpoints."""

import resource
import tracemalloc
from types import SimpleNamespace

import pytest
import torch

from wudabench.engine import checkpoint
from wudabench.engine.checkpoint import AtomicCheckpointIO, TimedCheckpoint, is_valid_checkpoint
from wudabench.utils.filesystem import WriteError

STATE = {"weights": [torch.full((2**18,), float(index)) for index in range(32)]}  # 1 MB each.


def test_saving_a_checkpoint_does_not_buffer_it_in_memory(tmp_path):
    tracemalloc.start()
    AtomicCheckpointIO().save_checkpoint(STATE, tmp_path / "state")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 4 * 2**20
    torch.testing.assert_close(torch.load(tmp_path / "state"), STATE)


def test_failed_write_preserves_the_previous_checkpoint(tmp_path):
    AtomicCheckpointIO().save_checkpoint({"epoch": 1}, tmp_path / "state")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5 * 2**20, limits[1]))
    try:
        with pytest.raises(WriteError, match="too large"):
            AtomicCheckpointIO().save_checkpoint(STATE, tmp_path / "state")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [torch.load(path) for path in tmp_path.iterdir()] == [{"epoch": 1}]


def test_checkpoint_with_one_flipped_bit_is_invalid(tmp_path):
    path = tmp_path / "state"
    AtomicCheckpointIO().save_checkpoint(STATE, path)
    assert is_valid_checkpoint(path)
    content = bytearray(path.read_bytes())
    content[len(content) // 3] ^= 1
    path.write_bytes(content)
    assert not is_valid_checkpoint(path)


@pytest.mark.parametrize(("save_seconds", "expected_count"), [(0.1, 50), (30, 4)])
def test_checkpoint_interval_grows_with_the_save_duration(
    save_seconds, expected_count, monkeypatch
):
    """Simulates 100 epochs of one minute each."""
    durations = [0.0]
    saved_paths = []
    monkeypatch.setattr(checkpoint, "time", SimpleNamespace(monotonic=lambda: sum(durations)))

    def save(path, weights_only):
        durations.append(save_seconds)
        saved_paths.append(path)

    trainer = SimpleNamespace(
        current_epoch=0, max_epochs=1000, should_stop=False, save_checkpoint=save
    )
    callback = TimedCheckpoint("state", lambda trainer, module: True)
    for _ in range(100):
        durations.append(60.01)
        callback.on_train_epoch_end(trainer, None)
    assert len(saved_paths) == expected_count
