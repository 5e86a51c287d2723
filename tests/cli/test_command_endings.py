"""However a command ends, it ends soon, in words, and with a status that says how."""

import os
import subprocess
import sys

import pytest

COMMAND = """
import errno, sys, threading, time, ppa
from ppa.cli import main

def runs(**options):
    {body}

ppa.runs, sys.argv[1:] = runs, ["runs"]
main._EXIT_PATIENCE_S = 0.2
main.main()
"""


def run(body, **options):
    command = [sys.executable, "-c", COMMAND.format(body=body)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("bytearray(2**60)", "memory ran out. Use fewer"),
        ("runs()", "unexpected RecursionError"),
        ("open('/dev/full', 'wb', 0).write(b'x')", "No space left on device."),
        ("open('no/such')", "no/such: No such file or directory."),
        ("{}['key']", "unexpected KeyError at <string>:6: 'key'. PPA_TRACEBACK=1 shows"),
        ("sys.exit('the script gave up')", "the script gave up"),
    ],
)
def test_any_error_ends_in_one_line(body, said):
    done = run(body)
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert said in line


def test_the_traceback_can_be_asked_for():
    assert "Traceback" in run("{}['key']", env=os.environ | {"PPA_TRACEBACK": "1"}).stderr


@pytest.mark.parametrize("option", ["--version", "--help"])
def test_a_full_standard_output_is_an_error(option):
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "ppa", option]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, timeout=120)
    assert done.returncode == 1
    assert done.stderr == "reading or writing failed: No space left on device.\n"


def test_a_stuck_thread_does_not_keep_an_interrupted_command_from_ending():
    done = run("threading.Thread(target=time.sleep, args=[5000]).start(); raise KeyboardInterrupt")
    assert (done.returncode, done.stderr.strip()) == (130, "")
