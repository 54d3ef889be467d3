"""The Triton engines and their kernels. Triton itself is imported only to compile a kernel."""
