"""The usual layers are seen to keep samples apart, whichever operators the device runs them by."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import paceline
from tests.runtime.test_rows import doubt


def convolutional():
    layers = nn.Conv1d(5, 4, 3), nn.GroupNorm(2, 4), nn.ReLU(inplace=True), nn.MaxPool1d(2)
    return nn.Sequential(*layers, nn.Dropout(), nn.Flatten(), nn.Linear(12, 8))


MODELS = {
    "convolutional": convolutional,
    "transformer": lambda: nn.TransformerEncoderLayer(8, 1, 16, batch_first=True),
    "LSTM": lambda: nn.LSTM(8, 8, 2, batch_first=True),
    "GRU": lambda: nn.GRU(8, 8, batch_first=True),
    "frozen BatchNorm": lambda: nn.BatchNorm1d(5).eval(),
    "RMSNorm": lambda: nn.RMSNorm(8),
}


def doubt_of(name):
    device = paceline.init().device
    model = MODELS[name]().to(device)

    def loss_of(x, y):
        with torch.autocast(device.type, torch.bfloat16, name in ("convolutional", "transformer")):
            output = model(x.to(device))
        scores = output[0] if isinstance(output, tuple) else output
        return F.cross_entropy(scores.flatten(1), y.to(device))

    return doubt(loss_of, torch.randn(6, 5, 8, dtype=torch.float32), torch.randint(8, (6,)))


@pytest.mark.parametrize("name", MODELS)
def test_the_usual_layers_are_passed(one_process, name):
    assert one_process(doubt_of, name) is None
