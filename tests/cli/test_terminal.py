"""What a worker wrote cannot drive the user's terminal."""

import io
import re
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from paceline_cli import logs, output, terminal, top, views
from paceline_core.measurements import RankMeasurement

CLIPBOARD, CLEAR, TITLE = "\x1b]52;c;aGk=\x07", "\x1b[2J", "\x1b]0;title\x1b\\"
HOSTILE = f"one{CLIPBOARD} two{CLEAR}{TITLE} three\x9b\x08\x1b"
OBEYED = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@given(st.text("\x1b\x9b\x07\r[]\\;0mJé\t\n"))
def test_no_control_character_is_left_however_they_are_nested(text):
    assert not OBEYED.search(terminal.plain(text))
    assert not OBEYED.search(re.sub(r"\r|\x1b\[[0-9;]*m", "", terminal.log_line(text)))


def test_text_tables_and_warnings_keep_only_their_words(capsys):
    output.show(HOSTILE)
    output.tell(HOSTILE)
    assert capsys.readouterr() == ("one two three\n", "one two three\n")
    output.show(views.listing([{"WAITS FOR": HOSTILE}]))
    table = capsys.readouterr().out
    assert "three" in table and not OBEYED.search(table)


def test_the_live_view_keeps_only_words():
    job = {"metadata": {"name": "a"}, "status": {"state": HOSTILE}}
    screen = io.StringIO()
    entry = top.Entry(job, [RankMeasurement(0, HOSTILE)])
    Console(file=screen, width=200).print(top.view([entry], HOSTILE))
    assert screen.getvalue().count("three") == 3 and not OBEYED.search(screen.getvalue())


@pytest.mark.parametrize("on_terminal", [False, True])
def test_a_log_keeps_its_colours_on_a_terminal_and_its_bytes_in_a_pipe(
    capsysbinary, monkeypatch, on_terminal
):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: on_terminal)
    line = f"1%\r\x1b[31m2%{CLIPBOARD}".encode() + b"\x9b"
    logs.show(logs.LogLine(3, line))
    shown = "1%\r\x1b[31m2%\ufffd\x1b[0m".encode() if on_terminal else line
    assert capsysbinary.readouterr().out == b"[3] %s\n" % shown
