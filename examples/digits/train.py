"""A CNN on scikit-learn's handwritten digits. Runs alone, under torchrun or as a TrainingJob."""

import argparse

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import paceline


def digits():
    images, labels = load_digits(return_X_y=True)
    images = torch.tensor(images / 16, dtype=torch.float32).view(-1, 1, 8, 8)
    images = F.interpolate(images, size=16, mode="bilinear")
    train_x, test_x, train_y, test_y = train_test_split(
        images, torch.tensor(labels), test_size=0.2, stratify=labels, random_state=0
    )
    return TensorDataset(train_x, train_y), TensorDataset(test_x, test_y)


def block(inputs, outputs):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(8, outputs), nn.ReLU()
    )


def cnn():
    return nn.Sequential(
        *(block(1, 32), block(32, 64), nn.MaxPool2d(2)),
        *(block(64, 64), block(64, 64), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(64 * 4 * 4, 10)),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=8)
    epochs = parser.parse_args().epochs

    world = paceline.init()
    torch.manual_seed(0)
    train_set, test_set = digits()
    model = cnn().to(world.device)
    loader = DataLoader(train_set, batch_size=120, shuffle=True)  # The batch of all ranks together.
    model, loader = paceline.prepare(model, loader)

    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, epochs * len(loader))
    paceline.checkpoint(loader, {"optimizer": optimizer, "schedule": schedule})

    for epoch in loader.epochs(epochs):
        for x, y in loader:
            x, y = x.to(world.device), y.to(world.device)
            loss = F.cross_entropy(model(x), y, label_smoothing=0.1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            paceline.report(loss=loss)
        if world.rank == 0:
            shares = " ".join(f"{share / loader.batch_size:.0%}" for share in loader.shares)
            print(f"epoch {epoch + 1}/{epochs}  loss {loss:.4f}  shares {shares}", flush=True)

    correct = torch.zeros((), device=world.device)
    with torch.no_grad():
        for x, y in paceline.split(DataLoader(test_set, batch_size=120)):
            x, y = x.to(world.device), y.to(world.device)
            correct += (model(x).argmax(1) == y).sum()
    paceline.all_reduce(correct)
    if world.rank == 0:
        print(f"test accuracy: {correct / len(test_set):.4f}")


if __name__ == "__main__":
    main()
