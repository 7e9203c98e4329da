"""LightningModules that hold unusual state, swap weights, or corrupt or exit their process."""

import os
import signal
import sys
from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from pytorch_lightning import Callback, LightningModule
from pytorch_lightning.callbacks import WeightAveraging
from torch import nn


class Base(LightningModule):
    def __init__(self, networks):
        super().__init__()
        self.model = nn.Sequential(networks.trunk(), networks.head())

    def forward(self, inputs):
        return self.model(inputs)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch.source.inputs), batch.source.labels)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, 0.9)


@torch.no_grad()
def negate_logits(module):
    for parameter in module.model[-1][-1].parameters():
        parameter.neg_()


class NegatingCallback(Callback):
    def on_validation_start(self, trainer, module):
        negate_logits(module)

    on_validation_end = on_validation_start


class SwapsInCallback(Base):
    def configure_callbacks(self):
        return NegatingCallback()


class SwapsInHooks(Base):
    def on_validation_epoch_start(self):
        negate_logits(self)

    def on_validation_epoch_end(self):
        negate_logits(self)
        self.log("loss", torch.stack([]).mean())  # No validation step has added an output.


class SwapsByFlag(Base):
    sign = 1

    def forward(self, inputs):
        return self.sign * self.model(inputs)

    def on_validation_model_eval(self):
        self.sign = -1

    def on_validation_model_train(self):
        self.sign = 1


class AveragesToZero(Base):
    def configure_callbacks(self):
        return WeightAveraging(avg_fn=lambda average, current, count: 0 * average)


class NegatingAtEnd(Callback):
    def on_train_end(self, trainer, module):
        negate_logits(module)


class SwapsAtEnd(Base):
    def configure_callbacks(self):
        return NegatingAtEnd()


class Distillation(Base):
    """A subclass stores its teacher outside `state_dict`."""

    def training_step(self, batch, batch_idx):
        teacher = self.get_teacher().eval()
        with torch.no_grad():
            for average, current in zip(teacher.parameters(), self.model.parameters()):
                average.lerp_(current, 0.1)
            expected = teacher(batch.target.inputs)
        consistency = F.mse_loss(self(batch.target.inputs), expected)
        return super().training_step(batch, batch_idx) + consistency


class TeacherInList(Distillation):
    def __init__(self, networks):
        super().__init__(networks)
        self.teachers = [deepcopy(self.model).eval()]

    def get_teacher(self):
        return self.teachers[0]


@dataclass(slots=True)
class Holder:
    teacher: nn.Module


class TeacherInHelper(Distillation):
    def __init__(self, networks):
        super().__init__(networks)
        self.holder = Holder(deepcopy(self.model).eval())

    def get_teacher(self):
        return self.holder.teacher


class RelabelsSource(Base):
    def on_train_epoch_start(self):
        data = self.trainer.datamodule
        if self.current_epoch == 1:
            data.relabel_source(1 - data.source.labels)


STEPS = {"count": 0}


class CountsInGlobal(Base):
    def training_step(self, batch, batch_idx):
        STEPS["count"] += 1
        return super().training_step(batch, batch_idx) / STEPS["count"]


class AliasesTensor(Base):
    def __init__(self, networks):
        super().__init__(networks)
        self.total = torch.ones(2)
        self.view = self.total[:1]

    def training_step(self, batch, batch_idx):
        self.total += 1
        return super().training_step(batch, batch_idx) / self.view[0]


class ReadsEpochAtStart(Base):
    def on_train_start(self):
        self.weight = 1 / (1 + self.current_epoch)

    def training_step(self, batch, batch_idx):
        return self.weight * super().training_step(batch, batch_idx)


class CorruptsProcess(Base):
    def on_train_start(self):
        for part in self.trainer.datamodule.feature_store._parts:
            part *= 0
        torch.set_default_dtype(torch.float64)
        np.seterr(all="raise")


class ExitsProcess(Base):
    """Exits on seed 1 only, by `sys.exit` ("exit"), `os._exit` ("_exit") or SIGKILL ("kill")."""

    def __init__(self, networks, exit_mode: str = "exit"):
        super().__init__(networks)
        self.exit_mode = exit_mode

    def on_train_epoch_end(self):
        if self.trainer.datamodule.random_keys[0].endswith("/1"):
            if self.exit_mode == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            elif self.exit_mode == "exit":
                sys.exit(0)
            else:
                os._exit(0)
