"""PyTorch models in the styles that users write, as test inputs for the importer."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

VOCABULARY_SIZE = 50


class BasicBlock(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        stride = out_channels // in_channels
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(out_channels)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(out_channels)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.append(nn.Conv2d(in_channels, out_channels, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(out_channels))

    def forward(self, x):
        hidden = F.relu(self.bn1(self.conv1(x)))
        return F.relu(self.bn2(self.conv2(hidden)) + self.downsample(x))


def create_stage(in_channels, out_channels):
    return nn.Sequential(BasicBlock(in_channels, out_channels), BasicBlock(out_channels, out_channels))


class ResNet18(nn.Module):
    """torchvision's ResNet-18 with an eighth of the channels."""

    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 8, 7, stride=2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(8)
        self.layer1 = create_stage(8, 8)
        self.layer2 = create_stage(8, 16)
        self.layer3 = create_stage(16, 32)
        self.layer4 = create_stage(32, 64)
        self.fc = nn.Linear(64, 10)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.bn1(self.conv1(x))), 3, stride=2, padding=1)
        for stage in (self.layer1, self.layer2, self.layer3, self.layer4):
            x = stage(x)
        return self.fc(F.adaptive_avg_pool2d(x, 1).flatten(1))


class MobileNet(nn.Module):
    """One inverted residual block with squeeze-and-excitation."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, stride=2, padding=1), nn.BatchNorm2d(8), nn.ReLU6())
        depthwise = nn.Conv2d(32, 32, 3, padding=1, groups=32, bias=False)
        self.expand = nn.Sequential(nn.Conv2d(8, 32, 1), nn.ReLU6(), depthwise, nn.BatchNorm2d(32), nn.Hardswish())
        self.excite = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Conv2d(32, 8, 1), nn.SiLU(), nn.Conv2d(8, 32, 1), nn.Hardsigmoid()
        )
        self.project = nn.Conv2d(32, 8, 1)
        self.head = nn.Sequential(nn.Dropout(), nn.Linear(8, 10), nn.LogSoftmax(1))

    def forward(self, x):
        x = self.stem(x)
        expanded = self.expand(x)
        x = x + self.project(expanded * self.excite(expanded))
        return self.head(x.mean([2, 3]))


class RecurrentClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY_SIZE, 8)
        self.lstm = nn.LSTM(8, 6, num_layers=2, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(12, 6, batch_first=True)
        self.fc = nn.Linear(12 + 6, 5)

    def forward(self, token_ids):
        sequence, _ = self.lstm(self.embedding(token_ids))
        _, gru_states = self.gru(sequence)
        return self.fc(torch.cat([sequence[:, -1], gru_states[-1]], 1))


class Transformer(nn.Module):
    """A class token, positional embeddings, and attention written by hand, as a function and as a module."""

    def __init__(self):
        super().__init__()
        self.class_token = nn.Parameter(torch.randn(1, 1, 16))
        self.positions = nn.Parameter(torch.randn(1, 7, 16))
        self.norm = nn.LayerNorm(16)
        self.qkv = nn.Linear(16, 48)
        self.projection = nn.Linear(16, 16)
        self.attention = nn.MultiheadAttention(16, 4, batch_first=True)
        self.register_buffer("causal_mask", torch.ones(10, 10).tril())

    def forward(self, x):
        x = torch.cat([self.class_token.expand(x.shape[0], -1, -1), x], 1) + self.positions
        batch_size, step_count, width = x.shape
        q, k, v = self.qkv(self.norm(x)).reshape(batch_size, step_count, 3, 2, 8).permute(2, 0, 3, 1, 4).unbind(0)
        scores = q @ k.transpose(-2, -1) / math.sqrt(8)
        scores = scores.masked_fill(self.causal_mask[:step_count, :step_count] == 0, -math.inf)
        heads = scores.softmax(-1) @ F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + F.gelu(self.projection(heads.transpose(1, 2).reshape(batch_size, step_count, width)))
        y, _ = self.attention(x, x, x)
        return y[:, 0]


class Decoder(nn.Module):
    """1-D layers, three kinds of upsampling, a gate and padding."""

    def __init__(self):
        super().__init__()
        self.encode = nn.Sequential(
            nn.Conv1d(2, 8, 3, padding=1), nn.LeakyReLU(0.2), nn.AvgPool1d(2), nn.Unflatten(2, (2, 3))
        )
        self.upsample = nn.Sequential(
            nn.ConvTranspose2d(8, 8, 3, stride=2, padding=1, output_padding=1),
            nn.GroupNorm(2, 8),
            nn.Upsample(scale_factor=2),
            nn.PixelShuffle(2),
        )

    def forward(self, x):
        value, gate = self.upsample(self.encode((x - 0.5) / 2)).chunk(2, 1)
        return F.pad(value.tanh() * (1 - gate.sigmoid()), (1, 0, 0, 2))


class ModelCase(NamedTuple):
    create_model: Callable[[], nn.Module]
    sample_shape: tuple[int, ...]
    takes_tokens: bool = False

    def create_batch(self, batch_size):
        shape = (batch_size, *self.sample_shape)
        return torch.randint(0, VOCABULARY_SIZE, shape) if self.takes_tokens else torch.rand(shape)


MODEL_CASES = {
    "resnet": ModelCase(ResNet18, (3, 40, 40)),
    "mobilenet": ModelCase(MobileNet, (3, 16, 16)),
    "recurrent": ModelCase(RecurrentClassifier, (7,), takes_tokens=True),
    "transformer": ModelCase(Transformer, (6, 16)),
    "decoder": ModelCase(Decoder, (2, 12)),
}
