"""The guard as a package: from a built wheel and from a local git URL, into an environment that has nothing else."""

import json
import os
import subprocess
import sys
import zipfile

import pytest
from claude_code import PACKAGE, copy_product
from run import WHEELS, python_in
from world import PAY

from collision_guard import __version__


def pip(*words):
    """The build takes setuptools from what tests/run.py downloaded, or else from the index."""
    source = ["--no-index", "--find-links", WHEELS] if any(WHEELS.glob("setuptools-*")) else []
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-cache-dir", *words, *source]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def a_wheel(w, source):
    pip("wheel", "--wheel-dir", w.folder / "dist", source)
    (wheel,) = (w.folder / "dist").iterdir()  # and none for a dependency
    assert wheel.name == f"collision_guard-{__version__}-py3-none-any.whl"
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert [name for name in names if ".dist-info/" not in name] == ["collision_guard.py"]
    assert any(name.endswith("/LICENSE") for name in names)
    return wheel


def a_git_url(w, source):
    w.sh("git init -q && git add . && git -c user.name=Dev -c user.email=dev@example.invalid commit -qm all", source)
    return "git+" + source.as_uri()


@pytest.mark.parametrize("make", [a_wheel, a_git_url])
def test_it_installs_and_works_outside_the_checkout(w, make):
    source, venv = copy_product(PACKAGE, w.folder / "source"), w.folder / "venv"
    (source / "tests").mkdir()
    (source / "tests/conftest.py").touch()
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    pip("--python", python_in(venv), "install", make(w, source))
    source.rename(w.folder / "gone")

    def run(*words, **more):
        program = python_in(venv).with_name("collision-guard.exe" if os.name == "nt" else "collision-guard")
        return subprocess.check_output([program, *words], cwd=w.root, env=w.env, encoding="utf-8", **more)

    assert run("--version").split() == ["collision-guard", __version__]
    report = run("selftest")
    assert "Self-test passed" in report and "run: collision-guard install" in report

    w.session().edit(PAY)
    call = {"hook_event_name": "PreToolUse", "session_id": "packaged", "cwd": str(w.root), "tool_name": "Write"}
    reply = json.loads(run(input=json.dumps({**call, "tool_input": {"file_path": PAY}})))
    assert reply["hookSpecificOutput"]["permissionDecision"] == "deny"

    (group,) = json.loads(run("install", "--print"))["hooks"]["PreToolUse"]
    assert str(python_in(venv).parent) in group["hooks"][0]["command"]
