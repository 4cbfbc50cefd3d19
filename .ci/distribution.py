"""Builds the sdist and the wheel, and uses the package as installed outside the checkout.

The one argument is the lock file that pins the dependencies.
"""

import os
import pathlib
import re
import subprocess
import sys
import tempfile
import zipfile

ROOT = pathlib.Path(__file__).resolve().parent.parent


def run(folder: pathlib.Path, *command: object, **settings: str) -> str:
    # Nothing may lead back to the checkout, or set what a new user would not.
    variables = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "JAX_PLATFORMS")}
    words = list(map(str, command))
    done = subprocess.run(
        words, cwd=folder, env=variables | settings, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{' '.join(words)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def check_contents(wheel: pathlib.Path) -> None:
    tracked = set(run(ROOT, "git", "ls-files", "jax_elemwise").splitlines())
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    if tracked != packed:
        sys.exit(f"The wheel lacks {sorted(tracked - packed)} and adds {sorted(packed - tracked)}")


def check_use(folder: pathlib.Path, python: pathlib.Path) -> None:
    demo = run(folder, python, "-m", "jax_elemwise")
    if not re.search("mish: (CPU|Pallas) kernel", demo):
        sys.exit(f"python -m jax_elemwise should show a kernel, but printed:\n{demo}")
    examples = re.findall(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.M | re.S)
    if not examples:
        sys.exit("The README has no Python example.")
    run(folder, python, "-c", "\n".join(examples))


def main(lock: pathlib.Path, folder: pathlib.Path) -> None:
    # `build` makes the wheel from the sdist, so a file missing there is missed here too.
    run(folder, sys.executable, "-m", "build", "--outdir", folder, ROOT)
    (wheel,) = folder.glob("*.whl")
    check_contents(wheel)
    run(folder, sys.executable, "-m", "venv", "venv")
    python = folder / "venv" / "bin" / "python"
    pip = (python, "-m", "pip")
    # Older versions of pip refuse a git URL that has no host.
    repository = "git+" + ROOT.as_uri().replace("file://", "file://localhost", 1)
    # The bare installations come first, because an extra's packages stay in the environment.
    for extra, url, backend in (
        ("", repository, None),
        ("", wheel.as_uri(), "auto"),
        ("[simulate]", wheel.as_uri(), "simulate"),
    ):
        requirement = f"jax-elemwise{extra} @ {url}"
        run(folder, *pip, "install", "--no-compile", "--constraint", lock, requirement)
        check_use(folder, python)
        if backend:
            run(folder, python, "-m", "jax_elemwise", "check", JAX_ELEMWISE_BACKEND=backend)
        run(folder, *pip, "uninstall", "--yes", "jax-elemwise")
        print(f"ok: {requirement}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(pathlib.Path(sys.argv[1]).resolve(), pathlib.Path(scratch))
