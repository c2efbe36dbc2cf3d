"""Shows that the bundle's extension loads and trains. usage: first_steps.py DEVICE"""

import sys

import scalekeeper
import torch


def main(device: str) -> None:
    weight = torch.nn.Parameter(torch.zeros(100_000, device=device))
    optimizer, scaler = torch.optim.SGD([weight], lr=1), scalekeeper.GradScaler(device)
    for slope in (1, 2, torch.inf, 4):
        optimizer.zero_grad()
        scaler.scale((weight * slope).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    torch.testing.assert_close(weight.detach(), torch.full_like(weight, -7))
    print(f"{scalekeeper.__file__} applied three steps and skipped one on {device}")


if __name__ == "__main__":
    main(sys.argv[1])
