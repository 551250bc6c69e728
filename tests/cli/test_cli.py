"""What all commands have in common."""

import os
import re
import shlex
import subprocess
import sys

import pytest
import typer
from support import parsed, uwfmil

from uwfmil.cli.main import app
from uwfmil.core.version import __version__

COMMANDS = typer.main.get_command(app).commands


@pytest.mark.parametrize("name", COMMANDS)
def test_each_option_has_help_and_each_command_an_example_that_parses(name):
    assert [each.name for each in COMMANDS[name].params if not each.help] == []
    example = shlex.split(uwfmil(name, "-h").out.partition("Example:")[2])
    assert example[:2] == ["uwfmil", name]
    parsed(*example[1:])


def test_exclude_takes_several_values_and_ends_at_the_next_flag():
    found = parsed("shard", "--exclude", "a", "b", "--verify", "images", "--exclude=c", "--exclude", "d", "e")
    assert (list(map(str, found["exclude"])), found["data"]) == (list("abcde"), "images")


def test_a_single_valued_flag_given_twice_warns(capsys):
    assert parsed("sweep", "--encoder=a", "--encoder=b", "--slurm", "--slurm")["encoder"] == ["a", "b"]
    assert not capsys.readouterr().err
    assert parsed("sweep", "--label-column", "a", "--label-column=b", "--workers=1", "--workers=2")["workers"] == 2
    assert re.findall(r"Warning: (\S+) takes one", capsys.readouterr().err) == ["--label-column", "--workers"]


@pytest.mark.parametrize("arguments", [["swep"], ["sweep", "--seed=1"], ["predict"], ["pretrain", "--device=gpu"]])
def test_a_mistyped_command_gets_one_line_and_status_2(arguments):
    (line,) = uwfmil(*arguments, expect=2).err.splitlines()
    assert line.startswith("uwfmil: ") and line.endswith("--help`.")


def test_no_arguments_give_help_and_version_gives_the_version():
    assert "--install-completion" in uwfmil().out
    assert uwfmil("--version").out == f"uwfmil {__version__}\n"


def python(script, *arguments, **variables):
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables, check=False)


def test_the_shell_completes_commands_flags_and_choices():
    def completions(line):
        words = {"COMP_WORDS": line, "COMP_CWORD": str(len(line.split()) - 1)}
        return python("import uwfmil.__main__", _UWFMIL_COMPLETE="complete_bash", **words).stdout.split()

    assert completions("uwfmil pre") == ["pretrain", "predict"]
    assert completions("uwfmil sweep --dry") == ["--dry-run"]
    assert completions("uwfmil sweep --recipe s") == ["strong"]


def test_help_imports_nothing_heavy():
    script = "import sys, atexit; atexit.register(lambda: print(*sys.modules)); import uwfmil.__main__"
    loaded = set(python(script, "sweep", "--help").stdout.splitlines()[-1].split())
    assert loaded & {"typer", "torch", "pandas", "numpy"} == {"typer"}


def test_a_traceback_shows_no_locals():
    script = (
        "import uwfmil.commands.starter as starter\n"
        "def fail(_):\n    patient = 'Zzyzx'[::-1]\n    raise KeyError\n"
        "starter.write_starters = fail\nimport uwfmil.__main__"
    )
    said = python(script, "init").stderr
    assert "KeyError" in said and "xzyzZ" not in said
