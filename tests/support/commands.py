"""Running a command to its end, as a shell does."""

import os
import subprocess
import sys


def kvindex(*arguments, stdin="", **environment):
    command = [sys.executable, "-m", "kvindex", *map(str, arguments)]
    return subprocess.run(
        command, input=stdin, capture_output=True, text=True, env=os.environ | environment, timeout=60
    )


def assert_refused(result, cause):
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1), result.stderr
    assert cause in result.stderr
