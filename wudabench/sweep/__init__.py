"""Training the runs of a grid that a store lacks: locally, on Slurm or under a wandb agent."""
