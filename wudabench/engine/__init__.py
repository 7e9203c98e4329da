"""Training and scoring a cohort, a set of runs in one batched model, with a Lightning Trainer."""
