"""The CPU kernels: their bindings to torch, and the compiler from programs to their interpreter."""
