"""Where the checkout and the tests' data lie."""

import pathlib

ROOT = pathlib.Path(__file__).resolve().parents[2]
DATA = ROOT / "tests" / "support" / "data"
