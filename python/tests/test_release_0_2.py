"""Programs that were written for release 0.2.0 keep working."""

import sys

from support import COMMAND, ROOT, output_of


def test_the_python_program_still_works():
    program = ROOT / "tests" / "release_0_2" / "program.py"
    assert output_of([*COMMAND, "run", "-n", "5", "--", sys.executable, program]) == "ok\n"
