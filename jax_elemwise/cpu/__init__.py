"""The CPU target: LLVM vector code that XLA calls through its foreign function interface (FFI).

`schedule` cuts a kernel into tiles. `loops` generates the code that computes a tile, and `staging`
the code that makes a strided tile contiguous. `runtime` walks the tiles, `handler` shares them
among XLA's threads, and `launch` puts all this into a custom call.
"""
