"""A short training run with graphconv's backend, compared with the same run in eager PyTorch."""

import copy
from collections.abc import Iterator

import torch
from torch import nn

import graphconv.torch  # noqa: F401  (An installed graphconv needs no import.)

torch.manual_seed(0)
torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
images, labels = torch.randn(16, 3, 16, 16), torch.arange(16) % 4
model = nn.Sequential(
    *(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU()),
    *(nn.Conv2d(16, 16, 3, stride=2, bias=False), nn.BatchNorm2d(16), nn.SiLU()),
    *(nn.Flatten(), nn.Linear(16 * 7 * 7, 4)),
).to(memory_format=torch.channels_last)


def iter_losses(model: nn.Module) -> Iterator[float]:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(8):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        yield loss.item()


compiled = torch.compile(copy.deepcopy(model), backend="graphconv")
for step, (loss, eager) in enumerate(zip(iter_losses(compiled), iter_losses(model), strict=True)):
    print(f"step {step}: loss {loss:.4f}, eager {eager:.4f}")
    torch.testing.assert_close(loss, eager, rtol=1e-2, atol=1e-3)
