"""An fp16 forward pass starts to overflow mid-run. PyTorch halves in silence; scalekeeper stops."""

from typing import Any

import scalekeeper
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def train(scaler: Any) -> None:
    torch.manual_seed(0)
    first, last = torch.nn.Linear(16, 32), torch.nn.Linear(32, 1)
    model = torch.nn.Sequential(first, torch.nn.ReLU(), last).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for step in range(1, 301):
        if step == 101:
            # The same function, with the large activations that bf16 pretraining can leave.
            with torch.no_grad():
                first.weight.mul_(2**16)
                first.bias.mul_(2**16)
                last.weight.div_(2**16)
        inputs = torch.randn(64, 16, device=DEVICE)
        with torch.autocast(DEVICE, torch.float16):
            loss = torch.nn.functional.mse_loss(model(inputs), inputs[:, :1].abs())
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        if step % 50 == 0:
            print(f"  step {step}: loss {loss.item():.4f}, scale {scaler.get_scale():g}")


def main() -> None:
    print("torch.amp.GradScaler:")
    train(torch.amp.GradScaler(DEVICE))
    print("scalekeeper.GradScaler:")
    try:
        train(scalekeeper.GradScaler(DEVICE))
    except scalekeeper.TrainingFailed as failure:
        print(f"  stopped at step {failure.step}: {failure.cause}")


if __name__ == "__main__":
    main()
