"""Seeding. Each random stream is determined by a run's key and a purpose, and by nothing else."""

__lazy_modules__ = ["torch"]

import hashlib
import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

# The environment variable in which Lightning's `seed_everything` stores its seed.
LIGHTNING_SEED_VARIABLE = "PL_GLOBAL_SEED"


def derive_seed(key: str, purpose: str) -> int:
    """Return a 63-bit seed for the stream `purpose` of the run `key`."""
    return int.from_bytes(hashlib.sha256(f"{key}/{purpose}".encode()).digest()[:8]) >> 1


def make_generator(key: str, purpose: str) -> np.random.Generator:
    """Return a NumPy generator for the stream `purpose` of the run `key`."""
    return np.random.default_rng(derive_seed(key, purpose))


def get_global_states() -> dict[str, Any]:
    """Return the states of Python's, NumPy's and torch's global generators, for a checkpoint."""
    algorithm, state_array, *other_fields = np.random.get_state()
    states: dict[str, Any] = {
        "python": random.getstate(),
        "numpy": (algorithm, np.asarray(state_array).tolist(), *other_fields),
        "torch": torch.get_rng_state(),
    }
    if torch.cuda.is_initialized():
        states["cuda"] = torch.cuda.get_rng_state()
    return states


def set_global_states(states: dict[str, Any]) -> None:
    """Restore the `states` that `get_global_states` returned."""
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"].cpu())
    if "cuda" in states and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(states["cuda"].cpu())


@contextmanager
def seed_global_generators(key: str, purpose: str) -> Iterator[None]:
    """Seed the global generators from `key` and `purpose`, and restore their states on exit."""
    previous_states = get_global_states()
    seed = derive_seed(key, purpose)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    # While this variable is set, each Trainer reseeds the global generators with it.
    lightning_seed = os.environ.pop(LIGHTNING_SEED_VARIABLE, None)
    try:
        yield
    finally:
        os.environ.pop(LIGHTNING_SEED_VARIABLE, None)
        if lightning_seed:
            os.environ[LIGHTNING_SEED_VARIABLE] = lightning_seed
        set_global_states(previous_states)
