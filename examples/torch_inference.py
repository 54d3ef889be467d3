"""A torchvision model, compiled with graphconv's backend: on the GPU if there is one."""

import torch
import torchvision

import graphconv.torch

device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
tensor_options = {"device": device, "dtype": dtype, "memory_format": torch.channels_last}
model = torchvision.models.resnet18().to(**tensor_options).eval()
images = torch.randn(2, 3, 64, 64).to(**tensor_options)

# The weights will not change, so batch norm may be folded into them.
torch._inductor.config.freezing = True
compiled = torch.compile(model, backend="graphconv")

with torch.no_grad(), graphconv.torch.fusions() as fusions:
    logits, expected = compiled(images), model(images)

print(*fusions, sep="\n")
print(f"relative difference from eager: {(logits - expected).norm() / expected.norm():.1e}")
torch.testing.assert_close(logits, expected, rtol=2e-2, atol=2e-2)
