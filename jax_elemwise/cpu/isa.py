"""The instruction sets that kernels are generated for, and the choice of one for this host."""

import dataclasses
import functools
import os
import platform
import sys

ENVIRONMENT_VARIABLE = "JAX_ELEMWISE_CPU"


@dataclasses.dataclass(frozen=True)
class InstructionSet:
    """All that the generator knows of a processor.

    `model` is LLVM's name for the baseline, so the code suits every host that has `features`.
    `flush_bits` are the bits of the floating-point control register that flush subnormals.
    `byte_shuffle` is the LLVM intrinsic that picks each byte from a slice of a table by an index,
    its lanes, and the slice's length. `word_shuffle` is one that can pick among eight 32-bit words,
    and its lanes. `bfloat16_rounding` is one that rounds two vectors into one.
    """

    name: str
    architecture: str
    model: str
    features: frozenset[str]
    vector_bytes: int
    registers: int
    flush_bits: int
    ieee_extrema: bool  # its minimum and maximum keep NaN and order the zeros
    byte_shuffle: tuple[str, int, int]
    word_shuffle: tuple[str, int]
    bfloat16_rounding: str | None = None


_V3 = frozenset({"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"})
_V4 = _V3 | {"avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"}

AVX2 = InstructionSet(
    name="avx2",
    architecture="x86_64",
    model="x86-64-v3",
    features=_V3,
    vector_bytes=32,
    registers=16,
    flush_bits=0x8040,
    ieee_extrema=False,
    byte_shuffle=("llvm.x86.avx2.pshuf.b", 32, 16),
    word_shuffle=("llvm.x86.avx2.permd", 8),
)
AVX512 = dataclasses.replace(
    AVX2,
    name="avx512",
    model="x86-64-v4",
    features=_V4,
    vector_bytes=64,
    registers=32,
    byte_shuffle=("llvm.x86.avx512.pshuf.b.512", 64, 16),
    word_shuffle=("llvm.x86.avx512.permvar.si.512", 16),
)
# AMD's from Zen 4, and Intel's from Sapphire Rapids.
AVX512_BF16 = dataclasses.replace(
    AVX512,
    name="avx512bf16",
    features=_V4 | {"avx512bf16", "avx512vbmi", "avx512bitalg", "avx512vpopcntdq", "gfni"},
    byte_shuffle=("llvm.x86.avx512.permvar.qi.512", 64, 64),
    bfloat16_rounding="llvm.x86.avx512bf16.cvtne2ps2bf16.512",
)
NEON = InstructionSet(
    name="neon",
    architecture="aarch64",
    model="generic",
    features=frozenset(),
    vector_bytes=16,
    registers=32,
    flush_bits=1 << 24,
    ieee_extrema=True,
    byte_shuffle=("llvm.aarch64.neon.tbl1.v16i8", 16, 16),
    word_shuffle=("llvm.aarch64.neon.tbl2.v16i8", 4),
)

# Best first.
BY_NAME = {isa.name: isa for isa in (AVX512_BF16, AVX512, AVX2, NEON)}


def architecture() -> str:
    return platform.machine().replace("arm64", "aarch64")


@functools.cache
def available() -> tuple[InstructionSet, ...] | str:
    """Those that this host can run, best first, or the reason why there is none."""
    candidates = [isa for isa in BY_NAME.values() if isa.architecture == architecture()]
    if sys.platform not in ("linux", "darwin") or not candidates:
        return f"CPU kernels do not cover {sys.platform} on {platform.machine()}"
    try:
        from llvmlite import binding
    except (ImportError, OSError) as error:
        return f"CPU kernels need llvmlite, which did not load ({error})"
    # Every AArch64 processor has NEON, and LLVM cannot list the features of some.
    asks = any(isa.features for isa in candidates)
    present = {name for name, has in binding.get_host_cpu_features().items() if has} if asks else ()
    usable = tuple(isa for isa in candidates if isa.features.issubset(present))
    missing = ", ".join(sorted(candidates[-1].features.difference(present)))
    return usable or f"CPU kernels need AVX2, and this processor lacks {missing}"


@functools.cache
def cap() -> str:
    """The name of the best instruction set that the environment allows, or nothing for any."""
    name = os.environ.get(ENVIRONMENT_VARIABLE, "").strip().lower()
    if name and name not in BY_NAME:
        raise ValueError(
            f"{ENVIRONMENT_VARIABLE}: unknown instruction set {name!r}; expected one of"
            f" {', '.join(BY_NAME)}"
        )
    return name


def for_host() -> InstructionSet | str:
    """The best that the host has and the environment allows, or the reason why there is none."""
    allowed = BY_NAME.get(cap())
    if isinstance(usable := available(), str):
        return usable
    return allowed if allowed in usable else usable[0]
