"""What all the commands share: help, errors in arguments, and output."""

import os
import re
import shlex

import pytest

import gpuio
from gpuio import cli
from gpuio.cli import _arguments, _output, main
from tests.cli import commands

COMMANDS = [[], *([name] for name in cli.COMMANDS)]


def output_on_exit(capsys, arguments, status=0):
    with pytest.raises(SystemExit) as raised:
        main(arguments)
    assert raised.value.code == status
    return capsys.readouterr()


@pytest.mark.parametrize("command", COMMANDS, ids=str)
def test_every_command_has_a_version_and_examples_that_parse(capsys, command):
    assert output_on_exit(capsys, [*command, "--version"]).out == f"gpuio {gpuio.__version__}\n"
    text = output_on_exit(capsys, [*command, "--help"]).out
    examples = re.findall(r"^  gpuio (.+?)  ", text.partition("examples:")[2], re.M)
    assert len(examples) >= 2
    for example in examples:
        assert "--help" in example or cli._parser().parse_args(shlex.split(example)).command


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        ([], "COMMAND"),
        (["frobnicate"], "invalid choice"),
        (["check", "-s", "lots"], "not a size such as 4GiB"),
        (["check", "-s", "9" * 400], "not a size"),
        (["bench", "--size", "big"], "not a size such as 4GiB"),
        (["serve", "--port", "x"], "--port"),
        (["doctor", "--require", "gds,luck"], "'luck' is none of gpu, gds, rdma"),
        (["doctor", "a", "b\nc"], r"b\nc"),
        (["serve", "--writ"], "unknown option --writ"),
        (["serve", "--token", "x"], "--token-file"),
        (["check", "--over"], "unknown option --over"),
        (["bench", "--js"], "unknown option --js"),
        (["doctor", "--js"], "unknown option --js"),
        (["config", "--lib"], "unknown option --lib"),
        (["--vers"], "unknown option --vers"),
    ],
)
def test_a_bad_argument_is_one_line(capsys, arguments, why):
    (line,) = output_on_exit(capsys, arguments, 2).err.splitlines()
    assert why in line and line.endswith("--help)")


@pytest.mark.parametrize(
    "command", [["doctor"], ["check", "-f"], ["serve"], ["bench", "small-reads-host", "--dir"]]
)
def test_a_name_in_an_error_is_escaped(capsys, tmp_path, command):
    name = os.fsdecode(b"/[red]\x1b[2J\nmissing\xff/x")
    assert main([*command, f"{tmp_path}{name}"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.isprintable() and "missing" in line


@pytest.mark.parametrize(
    ("text", "nbytes", "shown"),
    [
        ("256", 256_000_000, "256 MB"),
        ("1.5", 1_500_000, "1.5 MB"),
        ("4GiB", 4 << 30, "4 GiB"),
        ("125 mib", 125 << 20, "125 MiB"),
        ("17B", 17, "17 B"),
        ("2TB", 2 * 10**12, "2 TB"),
    ],
)
def test_sizes_are_shown_as_they_were_given(text, nbytes, shown):
    assert _arguments.size("MB")(text) == nbytes
    assert _output.format_size(nbytes) == shown


def test_a_terminal_gets_progress_and_colour_and_a_pipe_gets_neither(tmp_path):
    shown = commands.run_on_a_terminal("doctor", cwd=tmp_path)
    assert "Trying" in shown and "\x1b[1m" in shown
    status, output, errors = commands.run("doctor", cwd=tmp_path)
    assert (status, errors) == (0, "") and "\x1b" not in output and "Verdict" in output


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_a_closed_pipe_prints_no_error(tmp_path, form):
    reading, writing = os.pipe()
    os.close(reading)
    status, _, errors = commands.run("check", "-s1", *form, cwd=tmp_path, stdout=writing)
    os.close(writing)
    assert status and not errors
