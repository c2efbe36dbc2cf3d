"""Trains small models in fp32 and records their gradient ranges, for `scalekeeper simulate`.

    python bench/record_traces.py FOLDER [NAME...]

The text is the source of Python's standard library, and the images are drawn here.
"""

import functools
import sys
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

MODULES = ["argparse", "calendar", "difflib", "inspect", "pickle", "smtplib", "tarfile", "turtle"]
SAMPLES_PER_TENSOR = 256


@dataclass
class Task:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    loss: Callable[[], Tensor]
    steps: int = 6000


def source_of(module: str) -> str:
    return (Path(sysconfig.get_path("stdlib")) / f"{module}.py").read_text("utf-8")


@functools.cache
def corpus() -> Tensor:
    return torch.tensor(list("".join(map(source_of, MODULES)).encode()))


def next_byte_loss(predict: Callable[[Tensor], Tensor], batch: int, length: int) -> Tensor:
    text = corpus()[torch.randint(len(corpus()) - length, (batch, 1)) + torch.arange(length + 1)]
    return functional.cross_entropy(predict(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())


def shapes(batch: int) -> tuple[Tensor, Tensor]:
    """Noisy 16x16 diamonds, discs and squares, and which each is."""
    kinds = torch.randint(3, (batch,))
    power = torch.tensor([1.0, 2.0, 8.0])[kinds].view(-1, 1, 1)
    axis = torch.linspace(-1, 1, 16)
    x, y, size = torch.rand(3, batch, 1, 1) * 0.4
    distance = (axis.view(-1, 1) - x + 0.2).abs() ** power + (axis - y + 0.2).abs() ** power
    images = (distance < (size + 0.35) ** power).float() + 0.25 * torch.randn(batch, 16, 16)
    return images.clamp(0, 1).unsqueeze(1), kinds


def byte_transformer() -> Task:
    bytes_in, places, head = nn.Embedding(256, 48), nn.Embedding(32, 48), nn.Linear(48, 256)
    layer = nn.TransformerEncoderLayer(48, 4, 96, batch_first=True, norm_first=True)
    body = nn.TransformerEncoder(layer, 2, nn.LayerNorm(48), enable_nested_tensor=False)
    mask = nn.Transformer.generate_square_subsequent_mask(32)
    model = nn.ModuleList([bytes_in, places, body, head])

    def predict(text: Tensor) -> Tensor:
        logits: Tensor = head(body(bytes_in(text) + places.weight, mask))
        return logits

    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    return Task(model, optimizer, lambda: next_byte_loss(predict, 8, 32))


def byte_mlp() -> Task:
    model = nn.Sequential(nn.Embedding(256, 64), nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 256))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    return Task(model, optimizer, lambda: next_byte_loss(model, 4, 16))


def shapes_cnn() -> Task:
    model = nn.Sequential()
    for before, after in [(1, 8), (8, 16), (16, 32)]:
        model.extend([nn.Conv2d(before, after, 3, 2, 1), nn.BatchNorm2d(after), nn.ReLU()])
    model.extend([nn.Flatten(), nn.Linear(128, 3)])

    def loss() -> Tensor:
        images, kinds = shapes(16)
        return functional.cross_entropy(model(images), kinds)

    return Task(model, torch.optim.SGD(model.parameters(), 0.03, momentum=0.9), loss)


def shapes_vae() -> Task:
    encode = nn.Sequential(nn.Linear(256, 96), nn.ReLU(), nn.Linear(96, 16))
    decode = nn.Sequential(nn.Linear(8, 96), nn.ReLU(), nn.Linear(96, 256))
    model = nn.ModuleList([encode, decode])

    def loss() -> Tensor:
        images = shapes(32)[0].flatten(1)
        mean, log_variance = encode(images).chunk(2, 1)
        logits = decode(mean + torch.randn_like(mean) * (log_variance / 2).exp())
        error = functional.binary_cross_entropy_with_logits(logits, images, reduction="sum")
        total: Tensor = error + (mean**2 + log_variance.exp() - log_variance - 1).sum() / 2
        return total

    return Task(model, torch.optim.Adam(model.parameters(), 1e-3), loss)


def policy_gradient() -> Task:
    model = nn.Sequential(nn.Linear(256, 64), nn.Tanh(), nn.Linear(64, 3))

    def loss() -> Tensor:
        images, kinds = shapes(32)
        log_p = model(images.flatten(1)).log_softmax(1)
        actions = torch.multinomial(log_p.exp(), 1)
        reward = (actions == kinds.view(-1, 1)).float()
        objective: Tensor = log_p.gather(1, actions) * (reward - reward.mean())
        return -objective.mean()

    return Task(model, torch.optim.Adam(model.parameters(), 1e-3), loss)


def minilm_lora() -> Task:
    """Fine-tunes a pretrained encoder to tell which module a line comes from."""
    import peft
    import transformers

    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    base = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=8)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS")).train()
    lines = [[line for line in source_of(m).splitlines() if len(line) > 40] for m in MODULES]

    def loss() -> Tensor:
        labels = torch.randint(len(MODULES), (4,))
        text = [lines[label][torch.randint(len(lines[label]), ())] for label in labels]
        batch = tokenizer(text, padding=True, truncation=True, max_length=16, return_tensors="pt")
        value: Tensor = model(**batch, labels=labels).loss
        return value

    return Task(model, torch.optim.AdamW(model.parameters(), 5e-4), loss, steps=3000)


def row_of(task: Task, activations: list[Tensor]) -> str:
    """One step. Gradients of parameters and of modules' outputs count as held in fp16."""
    activations.clear()
    task.optimizer.zero_grad()
    loss = task.loss()
    torch.autograd.backward(loss)
    gradients = [p.grad.flatten() for p in task.model.parameters() if p.grad is not None]
    held = gradients + [a.grad.flatten() for a in activations if a.grad is not None]
    stride = sum(map(len, held)) // (SAMPLES_PER_TENSOR * len(held)) | 1
    sample = torch.cat([values[::stride] for values in held]).abs()
    nonzero = sample[sample > 0] if sample.any() else torch.ones(1)  # Zeros lose nothing.
    percentiles = nonzero.log2().quantile(torch.tensor([0.01, 0.1, 0.5]))
    seen = torch.cat(gradients)
    figures = [loss, seen.abs().max(), seen.norm(), max(values.abs().max() for values in held)]
    task.optimizer.step()
    return ",".join([f"{x.item():.5g}" for x in figures] + [f"{x:.2f}" for x in percentiles])


def record(task: Task, path: Path) -> None:
    activations: list[Tensor] = []

    def keep(_module: nn.Module, _inputs: object, output: object) -> None:
        if isinstance(output, Tensor) and output.requires_grad:
            output.retain_grad()
            activations.append(output)

    for module in task.model.modules():
        if next(module.children(), None) is None:
            module.register_forward_hook(keep)
    rows = [f"{step},{row_of(task, activations)}\n" for step in range(task.steps)]
    path.write_text("step,loss,grad_amax,grad_norm,backward_amax,u01,u10,u50\n" + "".join(rows))


def main(folder: str, *names: str) -> None:
    torch.set_num_threads(1)
    for make in (byte_mlp, shapes_cnn, shapes_vae, policy_gradient, byte_transformer, minilm_lora):
        if not names or make.__name__ in names:
            torch.manual_seed(0)
            record(make(), Path(folder) / f"{make.__name__}.csv")


if __name__ == "__main__":
    main(*sys.argv[1:])
