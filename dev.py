"""Runs the project's commands in a virtual environment that it sets up from the lock files.

It needs only Python 3.11 or later. Environments are kept in `.venv-<JAX version>`. With `--here`
it uses the interpreter that runs it instead, and installs nothing.
"""

import argparse
import hashlib
import importlib.metadata
import os
import pathlib
import re
import shutil
import subprocess
import sys
import time
import tomllib
from collections.abc import Callable, Iterable, Iterator

# Names interpreters one by one, since finding the later ones starts `pyenv`.
Candidates = Callable[[], Iterable[str]]

ROOT = pathlib.Path(__file__).resolve().parent
# Each JAX version that has a lock file, in order of preference, and the oldest Python it runs on.
OLDEST_PYTHON = {"0.11.2": (3, 12), "0.10.2": (3, 11), "0.12.1": (3, 12), "0.12.2": (3, 12)}
# No CUDA plugin could be had for these, so they are locked and installed for the CPU alone.
CPU_ONLY = {"0.12.2"}
# The oldest JAX is locked with the oldest llvmlite, so that both ends of its range are tested.
CONSTRAINTS = {"0.10.2": ["llvmlite<0.46; python_version < '3.14'"]}
# The CPU benchmark's other libraries. LiteRT runs XNNPACK, and oneDNN comes from conda-forge.
PEERS = ["torch==2.13.0", "ai-edge-litert==2.4.1", "ml_dtypes", "scipy"]
ONEDNN = "onednn=3.13"
# Each command's extras, and the Python invocations that it consists of.
COMMANDS = {
    "demo": ([], [["-m", "jax_elemwise"]]),
    "check": ([], [["-m", "jax_elemwise", "check"]]),
    "test": (["test"], [["-m", "pytest"]]),
    "benchmark": (["benchmark"], [["-m", "benchmarks"]]),
    "lint": (
        ["test", "lint"],
        [
            ["-m", "ruff", "check"],
            ["-m", "ruff", "format", "--check"],
            ["-c", "from importlinter.cli import lint_imports_command as main; main()"],
            ["-m", "mypy"],
        ],
    ),
    "docs": (["docs"], [["-m", "sphinx", "-W", "-q", "-E", "-c", "docs", ".", "build/docs"]]),
    "python": (["test", "lint"], [[]]),
}


def output_of(*command: str) -> str:
    """What a command prints, or nothing if it is missing or fails."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    except OSError:
        return ""
    return "" if done.returncode else done.stdout.strip()


def interpreters() -> Iterator[str]:
    yield sys.executable
    yield from (f"python3.{minor}" for minor in range(12, 16))
    pyenv = output_of("pyenv", "root") or os.environ.get("PYENV_ROOT") or "~/.pyenv"
    yield from map(str, sorted(pathlib.Path(pyenv).expanduser().glob("versions/3.1*/bin/python")))


def find_python(oldest: tuple[int, int], candidates: Candidates) -> str | None:
    probe = f"import ensurepip, sys; print(sys.executable * (sys.version_info >= {oldest}))"
    return next(filter(None, (output_of(name, "-c", probe) for name in candidates())), None)


def choose_jax(wanted: str | None, candidates: Candidates) -> tuple[str, str]:
    """A JAX version, and the first of the interpreters that can run it."""
    versions = [wanted] if wanted else list(OLDEST_PYTHON)
    for version in versions:
        if python := find_python(OLDEST_PYTHON[version], candidates):
            return version, python
    major, minor = min(OLDEST_PYTHON[version] for version in versions)
    sys.exit(f"Found no Python {major}.{minor} or later with the venv module on PATH or in pyenv.")


def cuda_extra() -> str | None:
    """The extra that suits this machine's NVIDIA driver, if it has one."""
    driver = output_of("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    major = driver.split(".")[0]
    if not major.isdigit():
        return None
    return "cuda13" if int(major) >= 580 else "cuda12"


def prepare(version: str, base_python: str, extras: list[str]) -> pathlib.Path:
    """Creates or completes the environment, and returns its interpreter."""
    folder, lock = ROOT / f".venv-{version}", ROOT / "locks" / f"jax-{version}.txt"
    python = folder / ("Scripts" if os.name == "nt" else "bin") / "python"
    extras = extras or ["benchmark"]  # An environment is stamped by its extras, so it needs one.
    sources = (ROOT / "pyproject.toml").read_bytes() + lock.read_bytes() + os.fsencode(ROOT)
    # A stamp is written last, so an interrupted installation is repeated.
    stamps = [folder / f"{hashlib.sha256(sources).hexdigest()[:16]}.{extra}" for extra in extras]
    if all(stamp.exists() for stamp in stamps) and output_of(str(python), "--version"):
        return python
    print(f"Installing JAX {version} and the extras {', '.join(extras)} in {folder}", flush=True)
    if not output_of(str(python), "-m", "pip", "--version"):
        run([base_python, "-m", "venv", "--clear", str(folder)])
    install = ["install", "--quiet", "-c", str(lock), "-e", f"{ROOT}[{','.join(extras)}]"]
    # Most modules are never imported, so compiling them is left to Python where it may do that.
    run(
        [str(python), "-m", "pip", *install, *([] if sys.dont_write_bytecode else ["--no-compile"])]
    )
    for stamp in stamps:
        stamp.touch()
    return python


def run(command: list[str], **variables: str) -> None:
    if status := subprocess.call(command, cwd=ROOT, env=variables | dict(os.environ)):
        sys.exit(status)


def relock() -> None:
    if not shutil.which("uv"):
        sys.exit("Updating the lock files needs uv: pip install uv")
    for version, (major, minor) in OLDEST_PYTHON.items():
        extras = "--extra test --extra lint --extra docs" if version in CPU_ONLY else "--all-extras"
        options = f"--quiet {extras} --universal --no-header --no-annotate --constraints -"
        subprocess.run(
            f"uv pip compile pyproject.toml {options} --python-version {major}.{minor} "
            f"--output-file locks/jax-{version}.txt".split(),
            input="\n".join([f"jax=={version}", *CONSTRAINTS.get(version, [])]).encode(),
            cwd=ROOT,
            check=True,
        )


def install_peers() -> None:
    """They get an environment of their own, so that their requirements cannot change ours."""
    folder = ROOT / ".venv-peers"
    python = str(folder / "bin" / "python")
    print(f"Installing {', '.join(PEERS)} and {ONEDNN} in {folder}", flush=True)
    if not output_of(python, "-m", "pip", "--version"):
        run([sys.executable, "-m", "venv", "--clear", str(folder)])
    run([python, "-m", "pip", "install", "--quiet", *PEERS])
    if any(folder.glob("onednn/conda-meta/onednn-*")):
        return
    if conda := next(filter(shutil.which, ("micromamba", "mamba", "conda")), None):
        options = ["--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
        run([conda, "create", *options, "--prefix", str(folder / "onednn"), ONEDNN])
    else:
        print("oneDNN is left out: installing it needs micromamba, mamba or conda on PATH.")


# The commands that need none of the locked environments.
CHORES = {"lock": relock, "peers": install_peers}


def missing_packages(extras: list[str]) -> list[str]:
    """Those that the package and these extras require, and this interpreter lacks."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    optional = project["optional-dependencies"]
    extras = extras + ["benchmark"] * ("test" in extras)
    lines = [*project["dependencies"], *(line for extra in extras for line in optional[extra])]
    wanted = {re.split(r"[^\w-]", line)[0] for line in lines} - {project["name"]}
    return sorted(name for name in wanted if not any(importlib.metadata.distributions(name=name)))


def output_arguments(command: str, folder: pathlib.Path) -> list[str]:
    """What makes a command leave its results in the folder."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"Cannot make the folder {folder}: {error.strerror}")
    if command == "test":
        return [f"--junitxml={folder.resolve() / time.strftime('tests-%Y%m%d-%H%M%S.xml')}"]
    return ["--output", str(folder.resolve())]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    environment = parser.add_mutually_exclusive_group()
    environment.add_argument(
        "--jax",
        choices=sorted(OLDEST_PYTHON),
        help="by default 0.11.2, or 0.10.2 where the newest Python is 3.11",
    )
    environment.add_argument("--here", action="store_true", help="use this interpreter as it is")
    parser.add_argument(
        "--output", type=pathlib.Path, metavar="DIR", help="the folder for the command's results"
    )
    parser.add_argument("command", choices=[*COMMANDS, *CHORES])
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the command")
    options = parser.parse_args()
    if options.output and options.command not in ("check", "test", "benchmark"):
        parser.error("--output is for check, test and benchmark")
    if options.here and options.command in CHORES:
        parser.error(f"{options.command} needs the network, so --here does not apply")
    return options


def main() -> None:
    options = parse_options()
    if options.command in CHORES:
        CHORES[options.command]()
        return
    extras, steps = COMMANDS[options.command]
    cuda = None if options.jax in CPU_ONLY else cuda_extra()
    variables = {} if cuda else {"JAX_PLATFORMS": "cpu"}
    # The checkout comes before any installed copy, also in the processes that tests start.
    paths = filter(None, (str(ROOT), os.environ.get("PYTHONPATH")))
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    missing = []
    if options.here:
        python = pathlib.Path(sys.executable)
        if missing := missing_packages([] if options.command == "python" else extras):
            print(f"{python} lacks {', '.join(missing)}: what needs them will fail.", flush=True)
    else:
        version, base_python = choose_jax(options.jax, interpreters)
        # `simulate` brings the CUDA 13 plugin, which cannot stand beside that for CUDA 12.
        platform = {"cuda12": ["cuda12"], "cuda13": ["cuda13", "simulate"], None: ["simulate"]}
        extras = extras if version in CPU_ONLY else platform[cuda] + extras
        python = prepare(version, base_python, extras)
    arguments = []
    if options.command == "test" and "pytest-xdist" not in missing:
        arguments += ["-n", "2"]
    if options.output:
        arguments += output_arguments(options.command, options.output)
    for step in steps:
        run([str(python), *step, *arguments, *options.arguments], **variables)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
