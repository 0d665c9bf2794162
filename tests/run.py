"""Runs the tests, after installing what they need: `python3 tests/run.py [pytest arguments]`.

Test files run side by side, each in a pytest of its own, as many at once as TEST_JOBS says. With a file or a test
named, or an option that needs one process (`-x`, `--pdb`, `-s`, `--lf`), it is one plain pytest.

`python3 tests/run.py --lint` runs ruff and mypy instead. The tools are installed once, in collision-guard-tests in the
user's cache folder or in the folder that TEST_TOOLS names. Inside the project, a plugin install would copy them all.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from xml.etree import ElementTree

PROJECT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
TOOLS = Path(os.environ.get("TEST_TOOLS") or CACHE / "collision-guard-tests").resolve()
WHEELS = TOOLS / "wheels"

CLAUDE_VERSION = "2.1.359"
CLAUDE = TOOLS / f"claude-{CLAUDE_VERSION}"
if sys.version_info >= (3, 11):
    TESTING, BUILDING, PRE_COMMIT = ["pip==26.3.1", "pytest==9.2.0"], ["setuptools==84.2.1"], ["pre-commit==4.7.0"]
else:  # the guard also runs on a system's own Python, back to 3.9, which those releases have left behind
    TESTING, BUILDING, PRE_COMMIT = ["pip==25.2", "pytest==8.4.2"], ["setuptools==80.9.0"], ["pre-commit==4.3.0"]
LINTING = ["ruff==0.17.8", "mypy==2.5.0"]
PLATFORMS = ["linux", "darwin", "win32"]
POWERSHELL_VERSION = "7.6.6"
POWERSHELL = TOOLS / f"powershell-{POWERSHELL_VERSION}"
NODE_HOOKS = TOOLS / "node-hooks"
NODE_HOOK_PACKAGES = ["husky@9.1.7", "lint-staged@17.7.1"]

# These start first, slowest first, so that no long file is left running alone at the end. The rest go by size.
SLOWEST = """
    claude_code lines damage commit upgrade install bad_input selftest hosts sharing faults simulation git reach notes
    shell plugin commands upkeep claims rescue races package
""".split()
# The options that mean the same when each file has its own pytest. An unknown one may not, so it gets a single pytest.
SHAREABLE = re.compile(r"-[qvl]+|-[rkmW].+|--(quiet|verbose|showlocals|(tb|color|durations|durations-min)=.+)")
SHAREABLE_WITH_VALUE = ["-k", "-m", "-r", "-W", "--tb", "--color", "--durations", "--durations-min"]
NO_REPORT = re.compile(r"-h$|-V+$|--(help|version|markers|junit-?xml)")  # with these there is nothing to count
NO_TESTS = 5  # pytest's exit code


def python_in(venv):
    return venv / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def venv_for(name):
    """Each Python version has its own."""
    return TOOLS / "{}-{}.{}".format(name, *sys.version_info)


def claude_program():
    """The native program in the pinned npm package, or None. A `claude` on the PATH is never used."""
    name = "claude.exe" if os.name == "nt" else "claude"
    return min(CLAUDE.glob(f"node_modules/@anthropic-ai/claude-code-*/{name}"), default=None)


def powershell_program():
    """The one that PWSH names, or that is on the PATH, or that was installed here; or None."""
    return os.environ.get("PWSH") or shutil.which("pwsh") or installed(POWERSHELL, "env/bin", "pwsh")


def pre_commit_program():
    """The pinned `pre-commit`, or None."""
    venv = venv_for("pre-commit")
    return installed(venv, python_in(venv).parent.name, "pre-commit")


def husky_program():
    """The pinned `husky`, or None. It needs `node` on the PATH."""
    return installed(NODE_HOOKS, "node_modules/.bin", "husky")


def lint_staged_program():
    """The pinned `lint-staged`, or None. It needs `node` on the PATH."""
    return installed(NODE_HOOKS, "node_modules/.bin", "lint-staged")


def installed(folder, programs, name):
    found = (folder / "installed.txt").is_file() and shutil.which(name, path=folder / programs)
    return Path(found) if found else None


def needed(thing, reason):
    """For a test: returns the thing. Without it the test is skipped, except in CI, where a skip would go unseen."""
    import pytest

    if not thing:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return thing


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
    """The interpreter of a virtual environment that holds these packages."""
    venv = venv_for(name)
    python = python_in(venv)
    once(venv, " ".join(packages), [sys.executable, "-m", "venv", venv], pip(python, "install", *packages))
    return python


def pip(python, *words):
    return [python, "-m", "pip", "--quiet", "--disable-pip-version-check", *words]


def install_from_npm():
    npm = shutil.which("npm")
    if not npm:
        if not (claude_program() and husky_program()):
            print("npm is missing, so the tests in real Claude Code, husky and lint-staged cannot run.", flush=True)
        return
    options = ["--ignore-scripts", "--no-package-lock", "--no-audit", "--no-fund", "--loglevel=error"]
    for folder, packages in (CLAUDE, [f"@anthropic-ai/claude-code@{CLAUDE_VERSION}"]), (NODE_HOOKS, NODE_HOOK_PACKAGES):
        once(folder, " ".join(packages), [npm, "install", "--prefix", folder, *options, *packages])


def install_powershell():
    micromamba, package = shutil.which("micromamba"), f"powershell={POWERSHELL_VERSION}"
    if micromamba and not powershell_program():
        # micromamba refuses a folder that it did not make, so its own is one level down.
        options = ["--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
        try:
            once(POWERSHELL, package, [micromamba, "create", "--prefix", POWERSHELL / "env", *options, package])
        except SystemExit as failure:  # conda-forge has no build for some platforms
            print(failure, flush=True)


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


def can_share(arguments):
    words = iter(arguments)
    return all(next(words, None) if word in SHAREABLE_WITH_VALUE else SHAREABLE.fullmatch(word) for word in words)


def longest_first():
    def place(path):
        name = path.stem.removeprefix("test_")
        return SLOWEST.index(name) if name in SLOWEST else len(SLOWEST), -path.stat().st_size

    return sorted((PROJECT / "tests").rglob("test_*.py"), key=place)


def jobs():
    given = os.environ.get("TEST_JOBS")
    if given:
        if not given.isdecimal() or int(given) < 1:
            sys.exit(f"TEST_JOBS must be a whole number above 0, not {given!r}.")
        return int(given)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores + 1, 8)  # one more than the cores, since many tests wait


def outcomes(report, code):
    """Counts the tests in one pytest's report. An error is a failure, and so is a pytest that ended badly."""
    try:
        cases = list(ElementTree.parse(report).iter("testcase"))
    except (OSError, ElementTree.ParseError):
        return Counter(failed=1)
    tests = {}
    for case in cases:  # a test that fails and then errs in its teardown is listed twice
        tests.setdefault((case.get("classname"), case.get("name")), set()).update(child.tag for child in case)
    counts = Counter(
        "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"
        for tags in tests.values()
    )
    if code not in (0, NO_TESTS) and not counts["failed"]:
        counts["failed"] = 1
    return counts


def summary(counts):
    return ", ".join(f"{counts[outcome]} {outcome}" for outcome in ("passed", "failed", "skipped"))


def in_one_process(command, arguments, env, reports):
    report = reports / "all.xml"
    with subprocess.Popen([*command, f"--junitxml={report}", *arguments], cwd=PROJECT, env=env) as process:
        while process.returncode is None:
            try:
                process.wait()
            except KeyboardInterrupt:  # pytest or its debugger got it too, and decides what it means
                pass
    if any(NO_REPORT.match(word) for word in arguments):
        return process.returncode
    counts = outcomes(report, process.returncode)
    print(summary(counts))
    return process.returncode if process.returncode > 0 else int(counts["failed"] > 0)


def side_by_side(command, arguments, env, reports):
    def run(number, path):
        name, began = path.relative_to(PROJECT).as_posix(), time.monotonic()
        report, output = reports / f"{number}.xml", reports / f"{number}.txt"
        with output.open("wb") as file:  # not a pipe, which a process that a test left behind would hold open
            words = [*command, f"--junitxml={report}", *arguments, name]
            code = subprocess.call(words, cwd=PROJECT, env=env, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
        return name, time.monotonic() - began, code, outcomes(report, code), output.read_bytes()

    shows_all = any(re.match(r"-[ql]*v|-r|--verbose|--durations", word) for word in arguments)
    total, failing, pool = Counter(), [], ThreadPoolExecutor(jobs())
    try:
        for future in as_completed([pool.submit(run, *each) for each in enumerate(longest_first())]):
            name, seconds, code, counts, output = future.result()
            total += counts
            print(f"{name:32}{seconds:5.0f} s  {summary(counts)}", flush=True)
            if not (counts["failed"] or shows_all):
                output = b"".join(line for line in output.splitlines(True) if line.startswith(b"SKIPPED"))
            sys.stdout.buffer.write(output)
            sys.stdout.buffer.flush()
            if counts["failed"]:
                failing.append(name)
                print(f"\n{name}: pytest exited with {code}\n", flush=True)
    except KeyboardInterrupt:
        print(f"\nInterrupted.\n{summary(total)}")
        return 130
    finally:
        pool.shutdown(cancel_futures=True)
    if failing:
        print("Failures in:", *sorted(failing))
    print(summary(total))
    return 1 if failing else 0 if total else NO_TESTS


def main(arguments):
    if arguments == ["--lint"]:
        return lint()
    python = environment("venv", TESTING)
    once(WHEELS, " ".join(BUILDING), pip(python, "download", "--dest", WHEELS, *BUILDING))
    environment("pre-commit", PRE_COMMIT)
    install_from_npm()
    install_powershell()
    env, pwsh = {**os.environ, "TEST_TOOLS": str(TOOLS)}, powershell_program()
    if pwsh:
        env["PWSH"] = str(pwsh)
    elif os.environ.get("CI"):
        env["PWSH"] = "pwsh"  # so the tests that need it try it, and fail instead of skipping
        print("PowerShell is missing, so its tests will fail. Install pwsh or micromamba.", flush=True)
    run = side_by_side if can_share(arguments) else in_one_process
    with tempfile.TemporaryDirectory() as reports:
        return run([str(python), "-m", "pytest", "-ra"], arguments, env, Path(reports))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
