"""What the guard takes a shell command to read and write."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from reading import Project, expected, is_observed, label
from shell_rows import GNU, NOT_RUN, OBSERVED, OBSERVED_GNU, OBSERVED_NOT_RUN, PORTABLE, READS, ZSH
from world import CART, LINES, PAY

EVERY_ROW = PORTABLE + GNU + NOT_RUN + OBSERVED + OBSERVED_GNU + OBSERVED_NOT_RUN + ZSH
OPTIONAL = {"node", "perl", "ed", "jq", "zip", "unzip", "patch", "flock"}
posix = pytest.mark.skipif(os.name == "nt", reason="needs a POSIX bash and symlinks")


@pytest.fixture(scope="module")
def untouched(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("shell"))


@pytest.fixture
def project(untouched, monkeypatch):
    return untouched.enter(monkeypatch)


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    return Project(tmp_path).enter(monkeypatch)


@pytest.fixture(scope="module")
def path_with_python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bin")
    (folder / "python3").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -ISB "$@"\n')
    (folder / "python3").chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"


def writes(project, command):
    return project.writes(project.plan("Bash", {"command": command}))


@pytest.mark.parametrize(("command", "does"), PORTABLE + GNU + NOT_RUN, ids=label)
def test_what_a_command_writes(project, command, does):
    assert writes(project, command) == expected(does)


@pytest.mark.parametrize(("command", "names"), READS, ids=label)
def test_what_a_command_reads(project, command, names):
    plan = project.plan("Bash", {"command": command})
    assert (project.reads(plan), project.writes(plan)) == (set(shlex.split(names)), {})


@pytest.mark.parametrize(("command", "does"), OBSERVED + OBSERVED_GNU + OBSERVED_NOT_RUN, ids=label)
def test_a_form_that_is_not_worked_out_names_no_wrong_file_and_is_observed(project, command, does):
    plan = project.plan("Bash", {"command": command})
    assert set(project.writes(plan)) <= set(expected(does))
    assert is_observed(plan) or set(project.writes(plan)) == set(expected(does))


@pytest.mark.parametrize("command", ["ls -l src", "cat a.txt | wc -l", "git status", 'echo "$HOME $x"', "rm a.txt"])
def test_a_command_whose_text_tells_all_is_no_script(project, command):
    assert not is_observed(project.plan("Bash", {"command": command}))


@pytest.mark.parametrize("variable", ["SHELL", "CLAUDE_CODE_SHELL"])
@pytest.mark.parametrize(("command", "does"), ZSH, ids=label)
def test_what_a_command_writes_in_zsh(project, monkeypatch, variable, command, does):
    monkeypatch.setenv("SHELL", "/bin/bash")
    monkeypatch.setenv(variable, "/bin/zsh")
    assert writes(project, command) == expected(does)


@pytest.mark.skipif(not shutil.which("zsh"), reason="zsh is not installed")
@pytest.mark.parametrize(("command", "does"), ZSH, ids=label)
def test_real_zsh_does_what_the_row_says(scratch, command, does):
    env = {"PATH": os.environ["PATH"], "HOME": str(scratch.home)}
    changes = scratch.changed_by(
        lambda: subprocess.run(["zsh", "-fc", command], cwd=scratch.root, env=env, capture_output=True)
    )
    assert changes == (set(expected(does)), set())


@pytest.mark.parametrize(
    "part",
    [
        "ls src/*(.)",
        "echo )",
        "print ${(j:,:)names} =(date)",
        "echo " + "$(" * 100 + ")" * 100,
        "x=ab && " + "x=$x$x && " * 40 + "true",
        "touch " + " ".join(f"made{number}" for number in range(5100)),
    ],
    ids=label,
)
@pytest.mark.parametrize("separator", ["; ", "\n", " && "], ids=label)
def test_a_part_that_cannot_be_read_costs_only_itself(project, part, separator):
    plan = project.plan("Bash", {"command": separator.join(["rm a.txt", part, "rm b.txt", "git reset --hard"])})
    assert project.writes(plan) == expected("remove a.txt b.txt")
    assert len(plan.git) == 1


@posix
@pytest.mark.parametrize(("command", "does"), PORTABLE + GNU + OBSERVED + OBSERVED_GNU, ids=label)
def test_real_bash_changes_the_same_files(scratch, path_with_python, tmp_path_factory, command, does):
    if (command, does) in GNU + OBSERVED_GNU and sys.platform != "linux":
        pytest.skip("needs the GNU tools and bash 4")
    for program in OPTIONAL.intersection(re.findall(r"\w+", command)):
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")
    env = {"PATH": path_with_python, "HOME": str(scratch.home), "TMPDIR": str(tmp_path_factory.getbasetemp())}
    env.update({name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ})
    answer, there = set(writes(scratch, command)), set(scratch.files())

    changed, made = scratch.changed_by(
        lambda: subprocess.run(
            ["bash", "-c", command], cwd=scratch.root, env=env, stdin=subprocess.DEVNULL, capture_output=True
        )
    )

    assert changed == there.intersection(expected(does)), "the row is wrong"
    if (command, does) in PORTABLE + GNU:
        assert changed == answer & there
    assert answer - there - {"t", "a.tmp"} <= made  # those two are gone again by the end


@posix
@pytest.mark.parametrize(
    ("command", "does"),
    [
        ("echo x > link", "replace a.txt"),
        ("cp b.txt link", "replace a.txt"),
        ("rm link", "remove link"),
        ("mv b.txt link", "move b.txt; replace link"),
        ("rm -rf door", "remove door"),
        ("rm door/api.py", "remove src/gen/api.py"),
        ("rm door/../db.py", "remove src/db.py"),
        ("cd door && cd .. && rm a.txt", "remove a.txt"),
        ("cd door && rm ../db.py", "remove src/db.py"),
    ],
    ids=label,
)
def test_a_symlink_is_followed_where_the_program_follows_it(scratch, command, does):
    (scratch.root / "link").symlink_to("a.txt")
    (scratch.root / "door").symlink_to("src/gen")
    assert writes(scratch, command) == expected(does)


def test_reading_every_row_starts_no_process_and_changes_no_file(scratch, monkeypatch):
    started = []
    for owner, name in [(subprocess, "Popen"), (os, "system"), (os, "fork"), (os, "posix_spawn"), (os, "execv")]:
        monkeypatch.setattr(owner, name, lambda *given, **_: started.append(given), raising=False)
    changes = scratch.changed_by(lambda: [writes(scratch, command) for command, _ in EVERY_ROW])
    assert (started, changes) == ([], (set(), set()))


@posix
def test_no_part_of_a_command_is_run_by_a_hook_or_by_explain(each_door):
    w, agent = each_door, each_door.session()
    for name in ("trip", "find", "grep", "ls", "sed", "python3", "node", "tar"):
        w.script(name, f": > {shlex.quote(str(w.folder / 'ran'))}")
    command = (
        "rm $(trip) `trip` <(trip) ${x:-$(trip)} $(( $(trip) )); eval trip; trip > $(trip); cat <<EOF\n$(trip)\nEOF\n"
        "find . -exec trip {} +; grep -rl line . | xargs sed -i 1d; rm $(ls); tar xf README.md; bash -c trip\n"
        "python3 -c \"open(__import__('os').popen('trip').read(), 'w')\"\n"
        "node -e \"fs.rmSync(require('child_process').execSync('trip'))\""
    )
    agent.bash(command, run=False)
    assert PAY in w.guard("explain", command).stdout
    assert not (w.folder / "ran").exists()
    w.sh("trip")
    assert (w.folder / "ran").exists()


def test_explain_lists_each_file_with_what_is_done_to_it(w):
    done = w.guard("explain", f"cat README.md; sed -i 1d {PAY}; echo x > {CART}; rm -r docs")
    rows = [line.split()[:2] for line in done.stdout.splitlines()]
    assert (done.returncode, rows) == (0, [["read", "README.md"], ["edit", PAY], ["replace", CART], ["remove", "docs"]])


def test_explain_says_when_the_text_tells_nothing(w):
    assert "nothing" in w.guard("explain", f"echo 'rm {PAY}'").stdout
    assert "may change other files" in w.guard("explain", "make").stdout


def test_explain_refuses_broken_syntax_without_a_traceback(rough):
    done = rough.guard("explain", "echo 'never closed")
    assert "never closes" in done.stdout + done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    "command",
    [
        "cd src && sed -i.bak 1d pay.py",
        "rm -rf src",
        "ruff format .",
        "find . -name 'p*.py' | xargs rm",
        f"python3 -c \"open('{PAY}', 'w')\"",
    ],
)
def test_a_shell_write_to_a_held_file_is_denied(w, command):
    holder, other = w.sessions(2)
    holder.edit(PAY)
    denial = other.bash(command, run=False).denial
    assert PAY in denial
    assert CART not in denial
    assert not other.retry().denial


def test_commands_that_leave_a_held_file_alone_pass_in_silence(w):
    holder, other = w.sessions(2)
    holder.edit(PAY)
    for command in (f"cat {PAY}", f"cp {PAY} copy.py", f"echo 'rm {PAY}'", "ruff format --check .", "prettier -w ."):
        assert other.bash(command, run=False).silent, command


@pytest.mark.parametrize("wrapper", ["rtk", "rtk proxy", "mise exec --", "mise x node@22 --"])
def test_git_behind_a_wrapper_is_checked(w, wrapper):
    holder, other = w.sessions(2)
    holder.edit(PAY)
    assert other.bash(f"{wrapper} git status", run=False).silent
    assert PAY in other.bash(f"{wrapper} git reset --hard", run=False).denial


def test_a_package_manager_claims_its_manifest_and_lock_file(w):
    w.sh("echo {} | tee package.json package-lock.json && git add . && git commit -qm packages")
    w.script("npm", 'echo "$2" | tee -a package.json package-lock.json')
    one, other = w.sessions(2)
    assert one.bash("npm install left-pad").silent
    assert other.bash("npm ci", run=False).silent
    denial = other.bash("npm install right-pad").denial
    assert "package.json" in denial and "package-lock.json" in denial
    assert not other.retry().denial


@pytest.mark.parametrize("command", [f'f=({PAY}); echo mine >> "${{f[0]}}"', f"f() {{ echo mine >> {PAY}; }}; f"])
def test_a_write_that_is_only_observed_is_still_the_callers(w, command):
    writer, other = w.sessions(2)
    assert writer.bash(command).silent
    assert PAY in other.bash("git reset --hard", run=False).denial


def test_a_shell_write_claims_its_file(each_door):
    holder, other = each_door.sessions(2)
    holder.bash(f'f={PAY}; echo more >> "$f"')
    assert PAY in other.write(PAY).denial
    assert each_door.text(PAY) == LINES + "more\n"


@pytest.mark.parametrize(("look", "denied"), [("cat", False), ("sed -n 1,99p", False), ("wc", True), ("grep l", True)])
def test_only_a_read_clears_a_stale_copy(w, look, denied):
    writer, other = w.sessions(2)
    other.read(PAY)
    writer.edit(PAY)
    writer.end()
    other.bash(f"{look} {PAY}")
    assert bool(other.bash(f"echo mine > {PAY}").denial) == denied
