"""The build picks its compiler and its architectures to suit the machine."""

import os
import pathlib
import shutil
import subprocess
import sys

import pytest

from tests.support import harness

CMAKE = shutil.which("cmake", path=pathlib.Path(sys.executable).parent) or "cmake"
KNOWN = {12.4: (75, 80, 86, 87, 89, 90), 12.9: (75, 80, 86, 87, 89, 90, 100, 120)}
KNOWN |= {11.8: KNOWN[12.4], 13.0: KNOWN[12.9]}
ALL = "80;90-real;100-real;120-real"


@pytest.fixture
def machine(tmp_path):
    """Calls a function of `machine.cmake`. Returns its result, and any warning."""

    def program(name, script):
        path = tmp_path / name
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return path

    def call(function, toolkits, driver=None, cards=(), broken=(), others=""):
        answers = f'*driver*) printf "{driver}\\n%.0s" {" ".join(cards)};; *) printf "%s\\n" '
        smi = f"case $1 in {answers}{' '.join(cards)};; esac" if driver else "echo 1.0; exit 9"
        program("nvidia-smi", smi)
        compilers = [
            program(
                f"nvcc-{toolkit}",
                f'case $1 in --version) echo "tools, release {toolkit}, V{toolkit}.1";; '
                f'--list-gpu-code) printf "sm_%s\\n" {" ".join(map(str, KNOWN[toolkit]))};; '
                f"*) exit {int(toolkit in broken)};; esac",
            )
            for toolkit in toolkits
        ]
        script = tmp_path / "script.cmake"
        script.write_text(
            f"cmake_minimum_required(VERSION 3.26)\ninclude({harness.ROOT}/cmake/machine.cmake)\n"
            f"{function}(result {' '.join(map(str, compilers))} {others})\n"
            'message(STATUS "${result}")'
        )
        environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        done = subprocess.run(
            [CMAKE, "-P", script], env=environment, capture_output=True, text=True, check=True
        )
        return done.stdout[3:].strip().removeprefix(f"{tmp_path}/nvcc-"), done.stderr

    return call


@pytest.mark.parametrize(
    ("driver", "toolkits", "broken", "chosen", "warns"),
    [
        (None, (13.0, 12.9), (), "13.0", False),
        ("580.65.06", (13.0, 12.9), (), "13.0", False),
        ("575.57.08", (13.0, 11.8, 12.9, 12.4), (), "12.9", False),
        ("535.104.05", (13.0, 12.4, 12.9), (12.4,), "12.9", False),
        ("535.104.05", (13.0, 12.4), (12.4,), "13.0", True),
        ("550.54.15", (13.0, 11.8), (), "13.0", True),
        (None, (11.8,), (), "", False),
    ],
)
def test_the_compilers_output_runs_on_the_driver(machine, driver, toolkits, broken, chosen, warns):
    result, warning = machine("choose_compiler", toolkits, driver, ("8.6", "8.6"), broken)
    assert (result, "cannot run the output of CUDA 13" in warning) == (chosen, warns)


@pytest.mark.parametrize(
    ("toolkit", "cards", "architectures"),
    [
        (13.0, (), ALL),
        (12.4, (), "80;90-real"),
        (13.0, ("9.0", "9.0"), "90"),
        (13.0, ("6.1", "8.9", "8.7"), "89;87"),
        (13.0, ("7.5",), ALL),
        (12.4, ("12.0", "8.6"), "80-virtual;86"),
    ],
)
def test_only_the_cards_present_are_built_for(machine, toolkit, cards, architectures):
    driver = "580.65.06" if cards else None
    assert machine("choose_architectures", (toolkit,), driver, cards) == (architectures, "")


def test_hopper_gets_machine_code_of_its_own(machine):
    assert machine("add_warpgroups", (), others=ALL) == ("80;90a-real;100-real;120-real", "")
    assert machine("add_warpgroups", (), others="90;89") == ("90a-real;90-virtual;89", "")
