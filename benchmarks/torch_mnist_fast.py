"""configs/mnist-fast.yaml as a tuned PyTorch script, which imports nothing from mlcli. The argument is the seed."""

import gzip
import json
import sys
from pathlib import Path

import torch
from torch import nn

DATA_DIRECTORY = Path(__file__).parents[1] / "datasets/mnist"
BATCH_SIZE = 128


def read_idx_values(name, header_size):
    content = gzip.decompress((DATA_DIRECTORY / f"{name}-ubyte.gz").read_bytes())
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)[header_size:]


def read_split(split):
    images = read_idx_values(f"{split}-images-idx3", header_size=16)
    labels = read_idx_values(f"{split}-labels-idx1", header_size=8)
    return images.reshape(-1, 28, 28, 1).permute(0, 3, 1, 2), labels.long()


def normalize_images(images):
    return images.float().sub_(0.1307 * 255).div_(0.3081 * 255)


def build_stage(channels, filters, kernel):
    return nn.Conv2d(channels, filters, kernel, bias=False), nn.MaxPool2d(2), nn.BatchNorm2d(filters), nn.ReLU(True)


def main(seed):
    torch.set_num_threads(2)
    torch.manual_seed(seed)
    x, y = read_split("train")
    x_test, y_test = read_split("t10k")
    head = nn.Flatten(), nn.Linear(800, 128, bias=False), nn.BatchNorm1d(128), nn.ReLU(True), nn.Linear(128, 10)
    model = nn.Sequential(*build_stage(1, 16, 5), *build_stage(16, 32, 3), *head).to(memory_format=torch.channels_last)
    batches = torch.randperm(len(x)).split(BATCH_SIZE)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, len(batches), cycle_momentum=False)
    for indices in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(normalize_images(x[indices])), y[indices], label_smoothing=0.1).backward()
        optimizer.step()
        schedule.step()
    model.eval()
    with torch.inference_mode():
        predictions = torch.cat([model(normalize_images(batch)).argmax(1) for batch in x_test.split(250)])
    print(json.dumps({"test": {"accuracy": (predictions == y_test).float().mean().item()}}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
