"""What the guard takes a PowerShell command to read and write."""

import json
import os
import shlex
import shutil
import subprocess

import pytest
from powershell_rows import NOT_RUN, OBSERVED, READS, ROWS
from reading import Project, expected, is_observed, label
from world import CART, PAY, PWSH

# One process runs every row, since starting it takes far longer than a row does. It answers each line with a line.
RUNNER = """
while ($line = [Console]::In.ReadLine()) {
    $folder, $command = ConvertFrom-Json $line
    Set-Location -LiteralPath $folder -ErrorAction Stop
    try { & ([scriptblock]::Create($command)) *> $null } catch { }
    [Console]::Out.WriteLine('finished')
}
"""


@pytest.fixture(scope="module")
def untouched(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("powershell"))


@pytest.fixture
def project(untouched, monkeypatch):
    return untouched.enter(monkeypatch)


@pytest.fixture(scope="module")
def pwsh(tmp_path_factory):
    """A folder, and a function that runs a command in the project there. The folder is fixed because $HOME is."""
    if not PWSH:
        pytest.skip("pwsh is not on PATH, and PWSH does not name it")
    folder, own = tmp_path_factory.mktemp("real"), tmp_path_factory.mktemp("pwsh")
    project = Project(folder)
    (own / "runner.ps1").write_text(RUNNER)
    env = {
        **os.environ,
        **dict.fromkeys(["HOME", "USERPROFILE"], str(project.home)),
        **dict.fromkeys(["XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME"], str(own)),
        "POWERSHELL_TELEMETRY_OPTOUT": "1",
        "POWERSHELL_UPDATECHECK": "Off",
        "DOTNET_SYSTEM_GLOBALIZATION_INVARIANT": "1",
    }
    words = [PWSH, "-NoProfile", "-NonInteractive", "-File", str(own / "runner.ps1")]
    with subprocess.Popen(words, cwd=own, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def run(command):
            print(json.dumps([str(project.root), command]), file=process.stdin, flush=True)
            assert "finished\n" in iter(process.stdout.readline, "")

        yield folder, run


def writes(project, command):
    return project.writes(project.plan("PowerShell", {"command": command}))


@pytest.mark.parametrize(("command", "does"), ROWS + NOT_RUN, ids=label)
def test_what_a_command_writes(project, command, does):
    assert writes(project, command) == expected(does)


@pytest.mark.parametrize("command", OBSERVED, ids=label)
def test_a_write_that_is_not_predicted_is_observed(project, command):
    plan = project.plan("PowerShell", {"command": command})
    assert (project.writes(plan), is_observed(plan)) == ({}, True)


@pytest.mark.parametrize(("command", "names"), READS, ids=label)
def test_what_a_command_reads(project, command, names):
    plan = project.plan("PowerShell", {"command": command})
    assert (project.reads(plan), project.writes(plan)) == (set(shlex.split(names)), {})


@pytest.mark.parametrize(("command", "does"), ROWS, ids=label)
def test_real_powershell_does_what_the_row_says(pwsh, command, does):
    if os.name == "nt" and ".rc" in command:
        pytest.skip("PowerShell on Windows may not take its home folder from the environment")
    folder, run = pwsh
    for entry in (folder / "shop").iterdir():
        shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
    project = Project(folder)
    there, named = set(project.files()), set(expected(does))

    changed, made = project.changed_by(lambda: run(command))

    assert changed == named & there
    assert named - there <= made


def test_a_powershell_write_to_a_held_file_is_denied(each_door):
    holder, other = each_door.sessions(2)
    holder.edit(PAY)
    assert other.call("PowerShell", {"command": "Get-Content src\\pay.py; 'x' > src\\cart.py"}).silent
    denial = other.call("PowerShell", {"command": "Remove-Item -Recurse .\\src"}).denial
    assert PAY in denial
    assert CART not in denial
    assert not other.retry().denial


def test_a_powershell_write_claims_its_file(w):
    holder, other = w.sessions(2)
    holder.call("PowerShell", {"command": f"Set-Content {PAY} x"}, lambda: (w.root / PAY).write_text("x\n"))
    assert PAY in other.edit(PAY).denial


def test_git_in_powershell_is_checked(w):
    holder, other = w.sessions(2)
    holder.edit(PAY)
    assert PAY in other.call("PowerShell", {"command": "git add -A; git commit -m 'All of it'"}).denial


def test_explain_reads_powershell_on_request(w):
    done = w.guard("explain", "--powershell", "Add-Content src\\pay.py x")
    assert done.stdout.split() == ["edit", PAY]
