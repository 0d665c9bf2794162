"""Runs the tests, after installing what they need: `python3 tests/run.py [pytest arguments]`.

`python3 tests/run.py --lint` runs ruff and mypy instead. The tools are installed once, in collision-guard-tests in the
user's cache folder or in the folder that TEST_TOOLS names. Inside the project, a plugin install would copy them all.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

PROJECT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
TOOLS = Path(os.environ.get("TEST_TOOLS") or CACHE / "collision-guard-tests").resolve()
WHEELS = TOOLS / "wheels"

CLAUDE_VERSION = "2.1.358"
CLAUDE = TOOLS / f"claude-{CLAUDE_VERSION}"
# The pip that comes with macOS's Python is too old for the package test.
TESTING = ["pip==25.2", "pytest==9.2.0" if sys.version_info >= (3, 10) else "pytest==8.4.2"]
BUILDING = ["setuptools==80.9.0"]
LINTING = ["ruff==0.17.8", "mypy==2.5.0"]
PLATFORMS = ["linux", "darwin", "win32"]


def python_in(venv):
    return venv / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def claude_program():
    """The native program in the pinned npm package, or None. A `claude` on the PATH is never used."""
    name = "claude.exe" if os.name == "nt" else "claude"
    return min(CLAUDE.glob(f"node_modules/@anthropic-ai/claude-code-*/{name}"), default=None)


def once(folder, what, *commands):
    """Runs the commands unless they have already filled this folder. An interrupted install is done again."""
    receipt = folder / "installed.txt"
    if receipt.is_file() and receipt.read_text() == what:
        return
    print(f"Installing {what} into {folder}", flush=True)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    for command in commands:
        if subprocess.call(list(map(str, command)), cwd=folder, stdin=subprocess.DEVNULL):
            sys.exit(f"Could not install {what}: `{' '.join(map(str, command))}` failed.")
    receipt.write_text(what)


def environment(name, packages):
    """The interpreter of a virtual environment that holds these packages. Each Python version has its own."""
    venv = TOOLS / "{}-{}.{}".format(name, *sys.version_info)
    python = python_in(venv)
    once(venv, " ".join(packages), [sys.executable, "-m", "venv", venv], pip(python, "install", *packages))
    return python


def pip(python, *words):
    return [python, "-m", "pip", "--quiet", "--disable-pip-version-check", *words]


def install_claude():
    npm, package = shutil.which("npm"), f"@anthropic-ai/claude-code@{CLAUDE_VERSION}"
    if npm:
        quiet = ["--no-package-lock", "--no-audit", "--no-fund", "--loglevel=error"]
        once(CLAUDE, package, [npm, "install", "--prefix", CLAUDE, "--ignore-scripts", *quiet, package])
    elif not claude_program():
        print("npm is missing, so the tests in real Claude Code cannot run.", flush=True)


def lint():
    if sys.version_info < (3, 10):
        sys.exit("mypy needs Python 3.10 or newer.")
    python = environment("lint", LINTING)
    checks = [["ruff", "check", "."], *(["mypy", "--strict", "--platform", platform] for platform in PLATFORMS)]
    failed = False
    for check in checks:
        print(*check, flush=True)
        failed |= subprocess.call([str(python), "-m", *check], cwd=PROJECT) != 0
    return int(failed)


def main(arguments):
    if arguments == ["--lint"]:
        return lint()
    python = environment("venv", TESTING)
    once(WHEELS, " ".join(BUILDING), pip(python, "download", "--dest", WHEELS, *BUILDING))
    install_claude()
    command = [str(python), "-m", "pytest", "-ra", *arguments]
    return subprocess.call(command, cwd=PROJECT, env={**os.environ, "TEST_TOOLS": str(TOOLS)})


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
