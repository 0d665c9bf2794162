"""The rules against false alarms go no further than they must: what is really lost still has a note or a copy."""

import pytest
from test_lines import is_calm, news, owned, posix, ran, run, take_back
from test_notes import person
from world import LINES, PAY

pytestmark = posix


def status(w):
    return w.sh("git status --short").stdout


def is_saved(w, text):
    """Whether a rescue copy has the text. A weave does not count, since no command gives it back."""
    copies = (path for path in w.state.rglob("*") if path.is_file() and path.parent.name != "versions")
    return any(text.encode() in path.read_bytes() for path in copies)


# --- Variables --------------------------------------------------------------------------------------------------------


def filled_in(w, name):
    a = w.session()
    a.write(name, "DEBUG=1\nTOKEN=fill-me-in\n")
    person(w, f"sed -i s/fill-me-in/sk9876543210123456789/ {name}")
    news(a)
    return a


def test_a_value_that_the_person_filled_in_is_kept_when_it_is_written_over_unseen(w):
    person(w, "echo .env > .gitignore && git add . && git commit -qm ignore")
    a = filled_in(w, ".env")
    assert a.write(".env", "DEBUG=0\nTOKEN=fill-me-in\n").denial or is_saved(w, "sk9876543210")


def test_commit_leaves_out_a_value_that_the_person_filled_in(w):
    filled_in(w, "app.env").guard("commit", "-m", "Add settings")
    assert "sk9876543210" not in w.sh("git log -p").stdout


def test_a_variable_whose_value_is_wiped_has_a_copy(w):
    a = w.session()
    a.write("deploy.sh", "TARGET=$(aws ssm get-parameter --name prod)\n")
    person(w, "echo TARGET= > deploy.sh")
    news(a)
    assert is_saved(w, "aws ssm")


# --- Formatters -------------------------------------------------------------------------------------------------------


@pytest.mark.parametrize("change", ["fix", f"sed -i s/30000/5/ {PAY}"], ids=["script", "sed"])
def test_a_change_is_not_formatting_because_a_formatter_follows_it(w, change):
    w.script("ruff", "true"), w.script("fix", f"sed -i s/30000/5/ {PAY}")
    a, b = w.sessions(2)
    a.swap(PAY, "line 05", "request_timeout = 30000")
    run(b, f"{change} && ruff format {PAY}")
    assert "+request_timeout = 5" in owned(b)
    assert " restore " in news(a)


# --- Moves ------------------------------------------------------------------------------------------------------------


@pytest.fixture
def replacer(w):
    """A session that has put its script's output in the place of a committed file."""
    w.script("generate", "seq 3 > ../new.py")
    a = w.session()
    a.bash("generate"), a.bash(f"rm {PAY}"), a.bash(f"mv ../new.py {PAY}")
    return a


def test_commit_does_not_empty_a_file_that_was_replaced_from_outside(w, replacer):
    replacer.guard("commit", "-m", "Regenerate")
    assert w.sh(f"git show HEAD:{PAY}").stdout in (LINES, "1\n2\n3\n")


def test_undo_does_not_join_a_file_and_what_replaced_it_from_outside(w, replacer):
    replacer.guard("undo", "src")
    assert w.text(PAY) in (LINES, "1\n2\n3\n")


def test_a_rename_can_be_undone_one_name_at_a_time(w):
    a = w.session()
    a.bash(f"mv {PAY} src/billing.py")
    ran(a.guard("undo", PAY)), ran(a.guard("undo", "src/billing.py"))
    assert status(w) == ""


# --- Twins ------------------------------------------------------------------------------------------------------------


def test_many_large_files_that_give_way_to_others_are_found_lost(w):
    a = w.session()
    for number in range(20):
        a.write(f"data/old{number}.csv", "".join(f"{number},{row},some value\n" for row in range(3000)))
    news(a)
    person(w, 'rm data/* && for i in $(seq 20); do seq -f "$i,%g,other" 3000 > data/new$i.csv; done')
    news(a), news(a), news(a)
    assert " restore " in a.heard


@pytest.mark.parametrize("keep", ["git commit -qam wip", "git stash"])
def test_a_branch_on_which_the_file_has_another_name_is_no_loss(w, keep):
    person(w, f"git checkout -q feature && git mv {PAY} src/billing.py && git commit -qm rename && git checkout main")
    a = w.session()
    a.swap(PAY, "line 05", "mine")
    news(a)
    person(w, f"{keep} && git checkout feature")
    assert is_calm(a)


def test_restore_brings_a_removed_file_back_and_leaves_its_look_alike_alone(w):
    a = w.session()
    a.write("en.yml", LINES + "hello there\n")
    news(a)
    person(w, "sed 's/hello there/bonjour/' en.yml > fr.yml && rm en.yml")
    ran(take_back(a))
    assert "bonjour" in w.text("fr.yml")
    assert (w.root / "en.yml").exists()


# --- Files outside a checkout -----------------------------------------------------------------------------------------


def during_tests(w, agent, command):
    """The person runs a command while the agent's test suite runs in the checkout."""
    agent.call("Bash", {"command": "make test"}, lambda: person(w, command))


def test_the_persons_edit_outside_the_checkout_during_a_script_is_kept(w):
    person(w, "echo one > ~/notes.txt")
    a = w.session()
    a.read(w.home / "notes.txt")
    during_tests(w, a, "echo theirs >> ~/notes.txt")
    a.bash("rm ~/notes.txt")
    assert is_saved(w, "theirs")


def test_a_reader_of_a_file_outside_the_checkout_is_not_blamed_for_the_persons_edit(w):
    person(w, "echo one > ~/notes.txt")
    a, b = w.sessions(2)
    a.read(w.home / "notes.txt")
    b.edit(w.home / "notes.txt", "precious")
    during_tests(w, a, "echo one > ~/notes.txt")
    assert "ask before" in news(b)
    assert news(a) == ""


# --- Commits and resets -----------------------------------------------------------------------------------------------


@pytest.mark.parametrize("place", ["stash", "worktree"])
def test_an_uncommitted_revert_is_lost_though_an_older_commit_has_the_same_bytes(w, place):
    person(w, f"sed -i 's/line 05/bug/' {PAY} && git commit -qam bug")
    a, b = w.sessions(2)
    if place == "stash":
        a.swap(PAY, "bug", "line 05")
        run(b, "git stash"), run(b, "git stash drop")
    else:
        a.swap(w.worktree("fix") / PAY, "bug", "line 05")
        run(b, "git worktree remove --force ../fix")
    assert " restore " in news(a)


def test_a_peers_removal_does_not_become_its_neighbours_after_a_reset(w):
    a, b = w.sessions(2)
    b.swap(PAY, "line 04\n", "")
    a.swap(PAY, "line 05", "mine")
    for step in ["git commit -qam wip", "git checkout feature", "git checkout main", "git reset HEAD~1"]:
        run(a, step)
    assert "-line 04" not in owned(a)


def test_a_line_that_was_built_on_twice_is_lost_with_the_top_one(w):
    a, b, c = w.sessions(3)
    a.swap(PAY, "line 05\n", "line 05\nprecious words\n")
    b.swap(PAY, "precious words", "other words")
    c.swap(PAY, "other words", "third thing")
    news(a)
    run(c, "git checkout .")
    assert owned(a) or " restore " in news(a)
