"""The repository's packages, built and installed as a user would get them."""

import subprocess
import sys
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[2]


def install(project, scratch, *options, python=sys.executable):
    """Build the wheel of `project` in `scratch`, and install it without its dependencies."""
    (wheel,) = WheelBuilder(str(project)).build(directory=str(scratch), versions=["standard"])
    pip = [sys.executable, "-m", "pip", "--isolated", "--python", python]
    subprocess.run([*pip, "install", "--quiet", "--no-index", "--no-deps", *options, wheel], check=True)
