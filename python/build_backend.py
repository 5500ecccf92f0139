"""What pip calls to build a checkout. The wheel holds the command and the plug-ins too, so `cargo xtask` makes it."""

import shutil
import subprocess
from pathlib import Path


class UnsupportedOperation(Exception):
    """By this name, a front end knows to build the wheel straight from the checkout."""


def build_wheel(
    wheel_directory: str, config_settings: dict[str, str] | None = None, metadata_directory: str | None = None
) -> str:
    """`--config-settings profile=dev` chooses cargo's profile."""
    if not shutil.which("cargo"):
        raise SystemExit("Building Tensorite from source needs Rust 1.94 or later, and cargo is not on the PATH.")
    profile = (config_settings or {}).get("profile", "release")
    path = subprocess.check_output(["cargo", "xtask", "wheel", "--profile", profile], encoding="utf-8").strip()
    return Path(shutil.copy(path, wheel_directory)).name


def build_sdist(sdist_directory: str, config_settings: dict[str, str] | None = None) -> str:
    raise UnsupportedOperation("Tensorite's source is its repository")
