"""A custom trunk: any nn.Module that takes a batch of samples and is built without arguments."""

from torch import nn


class Trunk(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.Linear(64, 128), nn.BatchNorm1d(128), nn.GELU(), nn.Dropout(0.1))
