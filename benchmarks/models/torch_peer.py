"""The same training steps in PyTorch, under `torch.compile` with CUDA graphs."""

import statistics
import time

import torch
import torchvision

from benchmarks.models.case import LEARNING_RATE
from benchmarks.models.model import CLASSES

MODELS = {
    "resnet50": "resnet50",
    "resnet18": "resnet18",
    "mobilenet_v2": "mobilenet_v2",
    "mobilenet_v3": "mobilenet_v3_large",
    "efficientnet_b0": "efficientnet_b0",
}
_WARM_UP_STEPS = 5


def measure(name: str, batch: int, side: int, rounds: int, steps: int) -> float:
    """Milliseconds for a step of torchvision's model, channels last and autocast to bfloat16."""
    torch.backends.cudnn.benchmark = True
    layout = {"device": "cuda", "memory_format": torch.channels_last}
    model = torchvision.models.get_model(MODELS[name], num_classes=CLASSES).to(**layout)
    images = torch.randn(batch, 3, side, side).to(dtype=torch.bfloat16, **layout)
    labels = torch.randint(CLASSES, (batch,), device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, momentum=0.9, fused=True)

    @torch.compile(mode="reduce-overhead")
    def loss_of(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            return torch.nn.functional.cross_entropy(model(images), labels)

    def milliseconds(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            torch.compiler.cudagraph_mark_step_begin()
            optimizer.zero_grad()
            loss_of(images, labels).backward()
            optimizer.step()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e3 / steps

    milliseconds(_WARM_UP_STEPS)
    return statistics.median(milliseconds(steps) for _ in range(rounds))
