"""Prints the model benchmark. Where it takes timings, it fails if a speed target is missed."""

import argparse
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax

from benchmarks.models import NAMES, compile_time, cpu, measure
from benchmarks.peers import clock
from jax_elemwise.diagnostics import measuring

Results = Mapping[str, Mapping[str, float]]
CompileTimer = Callable[..., Mapping[str, compile_time.Compile]]

# The least speed-up over stock that each must show. No other may be over 2% slower.
TARGETS = {"gelu_mlp-forward": 1.3, "gelu_mlp-training": 1.15, "mish_mlp-forward": 1.45}
_NO_SLOWER = 1 / 1.02
# The same for a CPU, where the limit is 3%.
CPU_TARGETS = {"black_scholes": 2.0, "pendulum": 2.0}
_CPU_NO_SLOWER = 1 / 1.03
_HEADER = f"{'model':19}{'variant':9}{'kernels':>8}{'temp MiB':>10}{'peak MiB':>10}{'ours':>6}"


def speedup(results: Results, variant: str) -> float:
    return results["stock"]["microseconds"] / results[variant]["microseconds"]


def rows(name: str, results: Results, on_cpu: bool = False) -> Iterator[str]:
    for variant, x in results.items():
        row = f"{name:19}{variant:9}{x['kernels']:8}{x['temporary_bytes'] / 2**20:10.1f}"
        row += f"{x['peak_bytes'] / 2**20:10.1f}{x['share']:6.0%}"
        row += "" if on_cpu else f"{x['translatable']:14.0%}"
        if "microseconds" in x:
            row += f"{x['microseconds']:11.1f}{speedup(results, variant):10.2f}"
        yield row


def misses(name: str, results: Results, on_cpu: bool = False) -> Iterator[str]:
    wanted = CPU_TARGETS.get(name, _CPU_NO_SLOWER) if on_cpu else TARGETS.get(name, _NO_SLOWER)
    for variant in results:
        if variant != "stock" and (found := speedup(results, variant)) < wanted:
            yield f"{name}, {variant}: {found:.2f} times stock's speed, short of {wanted:.2f}"


def compile_times(
    names: Sequence[str], target: str, small: bool, timer: CompileTimer
) -> Iterator[str]:
    """Prints a row for each model, and yields the misses."""
    print(f"Seconds to compile {compile_time.LAYERS} layers (over stock's; kernels of ours).")
    for name in names:
        compiles = timer(name, target=target, small=small, repeats=1 if small else 3)
        cells = (
            f"{variant} {seconds:5.1f} ({seconds / compiles['stock'].seconds:.2f}; {kernels})"
            for variant, (seconds, kernels) in compiles.items()
        )
        print(f"{name:19}", *cells, sep="  ", flush=True)
        growth = max(x.seconds for x in compiles.values()) / compiles["stock"].seconds
        if growth > compile_time.MOST_GROWTH and not small:
            yield f"{name}: {growth:.2f} times stock's time to compile"


def cpu_times(names: Sequence[str], small: bool) -> Iterator[str]:
    """Prints rows for each program, and yields the misses."""
    print(f"Wall-clock time of a step on {measuring.processor()}, JAX {jax.__version__}.")
    print(f"{_HEADER}{'µs':>11}{'speed-up':>10}")
    for name in names:
        results = cpu.measure(name, small=small)
        print(*rows(name, results, on_cpu=True), sep="\n", flush=True)
        yield from () if small else misses(name, results, on_cpu=True)


def main(argv: Sequence[str] | None = None, timer: CompileTimer = compile_time.measure) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL", help=f"any of {', '.join(cpu.NAMES)}")
    parser.add_argument(
        "--target",
        default="h100",
        choices=("a100", "h100", "b200"),
        help="the GPU to compile for when there is none",
    )
    parser.add_argument("--no-triton", action="store_true", help="leave all products to cuBLAS")
    parser.add_argument("--small", action="store_true", help="toy sizes, to check the set-up")
    instead = parser.add_mutually_exclusive_group().add_argument
    instead("--compile-time", action="store_true", help="time the compiles of deep models instead")
    instead("--cpu", action="store_true", help="time smaller models and float64 programs on a CPU")
    clock.add_malloc_option(parser.add_argument)
    args = parser.parse_args(argv)
    known = cpu.NAMES if args.cpu else NAMES
    if unknown := [name for name in args.names if name not in known]:
        hint = "it needs --cpu" if unknown[0] in cpu.NAMES else f"choose from {', '.join(known)}"
        parser.error(f"unknown model {unknown[0]!r}; {hint}")

    measuring.select_platform()
    if args.cpu:
        return _report(list(cpu_times(args.names or known, args.small)))
    if args.compile_time:
        return _report(list(compile_times(args.names or NAMES, args.target, args.small, timer)))
    timed = jax.default_backend() == "gpu"
    if timed:
        print(
            f"Wall-clock time of a step on {jax.devices()[0].device_kind}, JAX {jax.__version__}."
        )
    else:
        print(
            f"No GPU: compiled for {args.target} with JAX {jax.__version__}. These are not timings."
        )
    print(f"{_HEADER}{'translatable':>14}" + f"{'µs':>11}{'speed-up':>10}" * timed)
    options = {"xla_gpu_enable_triton_gemm": False} if args.no_triton else {}
    missed: list[str] = []
    for name in args.names or NAMES:
        results = measure(
            name, timed=timed, target=args.target, small=args.small, compiler_options=options
        )
        print(*rows(name, results), sep="\n", flush=True)
        if timed and not args.small:
            missed += misses(name, results)
    return _report(missed)


def _report(missed: Sequence[str]) -> int:
    for line in missed:
        print("Missed:", line)
    return 1 if missed else 0


if __name__ == "__main__":
    raise SystemExit(main())
