"""The Triton source. `Kernel.name` is the name of both a kernel's module and its function."""
