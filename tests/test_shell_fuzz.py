"""Whatever the text, the readers end within their budget and raise nothing."""

import os
import random
import re
import tracemalloc

import pytest
from powershell_rows import ROWS
from reading import Project
from shell_rows import GNU, NOT_RUN, OBSERVED, PORTABLE, ZSH, node, python
from world import PAY

import collision_guard as guard

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "500"))
SEEDS = range(4)
COMMANDS = {
    "Bash": [command for command, _ in PORTABLE + GNU + NOT_RUN + OBSERVED + ZSH],
    "PowerShell": [command for command, _ in ROWS],
}
ODD = [
    "",
    " ",
    "\n",
    "\t",
    "\r\n",
    "\0",
    "\ud800",
    "\udc80",
    "²",
    "٣",
    "é",
    "\u2028",
    "9" * 5000,
    "x" * 300,
    "''",
    '""',
]
SYNTAX = (
    "' \" ` \\ $ $( $(( )) ${ } { ( ) [ ] [[ ]] < > >> << <<- <<< <( >& 2>&1 & && | || ; ;; # ! = += , . .. * ** ? ~ - "
    "-- if then elif else fi for in do done while case esac function time $x $1 $@ ${x[9]} ${x%} ${x/ ${#x} $'\\ EOF "
    "[z-a] [! {1..3} {,} @( @{ @' '@ @\" \"@ <# #> $env: $_ -Path -: :: f() x=( {} %s"
).split()
OPERANDS = (
    "a.txt b.txt src src/ . .. nowhere *.txt list fix.diff pack.tgz pack.zip $x - -- {} ';' + 0 1 a=b '(' '!'".split()
)
VALUES = (
    "'a.txt' 'src' '' '*' '**/*.py' 'w' '{}' '%s' '\\0' '\\ud800' 0 -1 None x p [] ['a.txt'] [p,1] {'a':p} *x".split()
)
PYTHON = (
    "open({},{}) Path({},{}) Path({}).rename({}) Path({}).glob({}) Path({}).with_suffix({}) Path({}).open({}) "
    "shutil.move({},{}) os.remove({}) os.chdir({}) os.path.join({},{}) glob.glob({}) os.getenv({}) sorted({}) str({}) "
    "os.path.expanduser({}) fileinput.input({},inplace={}) ({})[{}] ({})[{}:] ({}+{}) ({}/{}) ({}%{}) ({}).format({}) "
    "({}).items() ({}).parent ({}).endswith({}) ({}).replace({}) (x:={}) f({},a={}) os.system({}) subprocess.run({}) "
    "open() Path({}).read_text() os.path.exists({}) ({}=={})"
).split()


@pytest.fixture(scope="module")
def untouched(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("fuzz"))


@pytest.fixture
def project(untouched, monkeypatch):
    """The readers see the project alone, wherever a random path may point."""
    scandir, folder = os.scandir, untouched.folder.as_posix()

    def inside(path):
        if not guard.is_beneath(guard.real_path(os.fspath(path)), folder):
            raise PermissionError(path)
        return scandir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", inside)
        yield untouched.enter(patch)


def pieces(text):
    return re.findall(r"\w+|\s+|.", text)


def soup(dice, tool):
    words = SYNTAX + ODD + pieces(dice.choice(COMMANDS[tool])) * 4
    return "".join(dice.choice(words) + dice.choice(["", " "]) for _ in range(dice.randint(1, 15)))


def mutant(dice, tool):
    parts = pieces(dice.choice(COMMANDS[tool]))
    for _ in range(dice.randint(1, 3)):
        at, other = dice.randint(0, len(parts)), pieces(dice.choice(COMMANDS[tool]))
        new = dice.choice([[], [dice.choice(SYNTAX)], [dice.choice(ODD)], other[dice.randrange(len(other)) :]])
        parts[at : at + dice.choice([0, 1, 1, 2, 99])] = new
    return "".join(parts)


def program(dice, tool):
    """Any program that the guard knows, with options and operands meant for others."""
    words = [word for _ in range(3) for word in dice.choice(COMMANDS[tool]).split() if word[0] == "-" or word.isalpha()]
    given = [dice.choice(dice.choice([words or ODD, OPERANDS, OPERANDS, ODD])) for _ in range(dice.randint(0, 6))]
    around = dice.choice(["%s", "%s", "rm $(%s)", "cat list | %s | xargs rm", "cd $x; %s"])
    return around % " ".join([dice.choice(sorted(guard.program_table())), *given])


def inline(dice, _tool):
    def value(depth):
        if not depth or dice.random() < 0.3:
            return dice.choice(VALUES)
        return dice.choice(PYTHON).format(value(depth - 1), value(depth - 1))

    forms = ["{}", "x = {}", "x, p = {}", "for p in {}: {}", "if {}: {}", "with {} as x: {}", "def f(p, a={}): {}"]
    lines = [dice.choice(forms).format(value(3), value(2)) for _ in range(2)]
    return python("\n".join(["import glob; from pathlib import Path; p = Path('a.txt')", *lines]))


def steps_for(project, tool, command):
    """The steps that reading took, and whether it came to the end."""
    budget = guard.Budget(3600)
    plan = project.plan(tool, {"command": command}, budget)
    return budget.steps, not plan.problems


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("tool", "make"),
    [("Bash", make) for make in (soup, mutant, program, inline)] + [("PowerShell", make) for make in (soup, mutant)],
)
def test_random_text_is_read_or_passed_unchecked(project, tool, make, seed):
    dice, faults, finished = random.Random(seed), {}, 0
    for _ in range(ROUNDS):
        command = make(dice, tool)
        try:
            finished += steps_for(project, tool, command)[1]
        except Exception as error:
            faults.setdefault(repr(error)[:40], ascii(command)[:400])
    assert faults == {}
    assert finished > ROUNDS // 10


@pytest.mark.parametrize("tool", COMMANDS)
def test_a_command_cut_off_anywhere_is_read_or_passed_unchecked(project, tool):
    cuts = {command[:end] for command in COMMANDS[tool][::3] for end in range(len(command))}
    assert max(steps_for(project, tool, command)[0] for command in cuts) < 100_000


# What comes first, what is repeated, and what comes last.
LONG = {
    "commands": ("Bash", "", "echo some words here; ", ""),
    "conditions": ("Bash", "", "./check one thing || ", "true"),
    "pipeline": ("Bash", "", "cat a.txt b.txt | ", "cat"),
    "operands": ("Bash", "rm ", "nowhere/at/all.txt ", ""),
    "one word": ("Bash", "echo ", "'some'\"text\"$x", ""),
    "assignments": ("Bash", "", "name=some-value; ", ""),
    "substitutions": ("Bash", "echo ", "$(echo some text) ", ""),
    "heredoc": ("Bash", "cat > a.txt <<EOF\n", "a line with a $name in it\n", "EOF"),
    "heredocs": ("Bash", "", "cat <<EOF\na line\nEOF\n", ""),
    "branches": ("Bash", "if a; then b; ", "elif a; then b; ", "fi"),
    "patch header": ("Bash", "patch <<EOF\n--- ", "a", "\nEOF"),
    "comments": ("Bash", "", "# it's a comment\n", ""),
    "cmdlets": ("PowerShell", "", "Write-Output 'some text'; ", ""),
    "brackets": ("PowerShell", "echo ", "(Get-Some thing) ", ""),
    "here-string": ("PowerShell", "@'\n", "a line of text\n", "'@ > a.txt"),
}


def repeated(shape, size):
    tool, head, unit, tail = LONG[shape]
    return tool, head + unit * ((size - len(head + tail)) // len(unit)) + tail


@pytest.mark.parametrize("shape", LONG)
def test_steps_grow_in_line_with_the_text(project, shape):
    (small, _), (large, finished) = (steps_for(project, *repeated(shape, size)) for size in (4000, 32_000))
    assert finished
    assert large <= 9 * small


@pytest.mark.parametrize("shape", ["operands", "heredoc", "patch header", "here-string"])
def test_the_longest_command_is_read_to_its_end_in_linear_steps(project, shape):
    small, _ = steps_for(project, *repeated(shape, guard.MB // 64))
    large, finished = steps_for(project, *repeated(shape, guard.MB))
    assert finished
    assert large <= 65 * small


EXPLOSIVE = {
    "braces": "rm " + "{a,b}" * 60,
    "ranges": "rm " + "{1..999}" * 6,
    "doubling": "x=ab; " + "x=$x$x; " * 60 + "rm $x",
    "doubling array": "x=(a); " + 'x+=("${x[@]}"); ' * 60,
    "doubling file": "echo x > f; " + "cat f f > f; " * 27 + "rm $(cat f)",
    "loops": "for a in {1..99}; do " * 8 + ":" + "; done" * 8,
    "functions": "f0() { :; }; " + "".join(f"f{n + 1}() {{ f{n}; f{n}; }}; " for n in range(30)) + "f30",
    "recursion": "f() { f | f & }; f",
    "endless loop": "while true; do echo; done",
    "eval of itself": "x='eval $x'; eval $x",
    "script of itself": "echo 'sh f; sh f' > f; sh f",
    "parentheses": "( " * 5000,
    "substitutions": "echo " + "$(" * 5000,
    "defaults": "echo " + "${x:-" * 5000,
    "wrappers": "env " * 5000 + "true",
    "xargs": "xargs " * 5000 + "true",
    "find groups": "find . " + "'(' " * 5000 + "-delete",
    "long pipeline": "rm $(echo x" + " | cat" * 5000 + ")",
    "python modules": "python -m " * 5000,
    "python sum": python("x = " + "+".join(["'a'"] * 900)),
    "python doubling": python("x = 'ab'\n" + "x = x + x\n" * 60),
    "python loops": python(
        "x = ['a'] \n" + "".join(" " * n + "for a in [x, x, x]:\n" for n in range(19)) + " " * 19 + "a"
    ),
    "deep folders": "mkdir " + "".join(f"{n}/{'a/' * 2000} " for n in range(30)),
    "xargs marks": f"echo {'a' * 5000} | xargs -I x rm {'x' * 30_000}",
    "node calls": node("f(" * 5000),
    "node doubling": node("x = 'ab';" + "x = `${x}${x}`;" * 27),
}


EXPLOSIVE_POWERSHELL = {
    "doubling text": "$x = 'ab'; " + '$x = "$x$x"; ' * 60,
    "one variable many times": f"$x = '{'a' * 5000}'; echo \"{'$x' * 30_000}\"",
    "blocks": "{ " * 5000,
}


@pytest.mark.parametrize("shape", [*EXPLOSIVE, *EXPLOSIVE_POWERSHELL])
def test_text_that_explodes_stops_before_it_fills_memory(project, monkeypatch, shape):
    monkeypatch.setattr(guard, "MAX_STEPS", 30_000)
    call = ("Bash", EXPLOSIVE[shape]) if shape in EXPLOSIVE else ("PowerShell", EXPLOSIVE_POWERSHELL[shape])
    tracemalloc.start()
    try:
        steps_for(project, *call)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 50 * guard.MB


@pytest.mark.parametrize("tool", COMMANDS)
def test_a_part_nested_too_deep_is_logged_and_the_rest_is_checked(rough, tool):
    holder, other = rough.sessions(2)
    holder.edit(PAY)
    assert PAY in other.call(tool, {"command": f"rm {PAY}; " + "( " * 100}).denial
    assert {line.split()[2] for line in rough.faults()} == {"unchecked"}


@pytest.mark.parametrize("tool", COMMANDS)
def test_a_command_that_is_too_long_passes_with_a_log_line(rough, tool):
    holder, other = rough.sessions(2)
    holder.edit(PAY)
    assert other.call(tool, {"command": f"rm {PAY}; " + "x" * guard.MB}).silent
    assert {line.split()[2] for line in rough.faults()} == {"unchecked"}
    assert other.call(tool, {"command": f"rm {PAY}"}).denial
