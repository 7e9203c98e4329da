"""Trains Co+TCL, with its first stage, under a custom Trainer, logger and checkpoint callback."""

from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger

import wudabench

datamodule = wudabench.make_datamodule("books-dvd", noise="S20", seed=0, profile="smoke")
method = wudabench.make_method("co-tcl", datamodule)

# This score needs no target label.
checkpoint = ModelCheckpoint(monitor="noisy_source_accuracy", mode="max")
logger = CSVLogger("results", name="own-trainer")
trainer = Trainer(devices=1, logger=logger, log_every_n_steps=1, callbacks=[checkpoint])
trainer.fit(method, datamodule=datamodule)

best = type(method).load_from_checkpoint(checkpoint.best_model_path)
trainer.test(best, datamodule=datamodule)
