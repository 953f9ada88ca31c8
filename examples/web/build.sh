# Compiles net.h, through model.c, to the net.wasm that index.html loads.
clang --target=wasm32-wasi -mexec-model=reactor -O3 -msimd128 -Wl,-s model.c -o net.wasm
