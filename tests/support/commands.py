"""Running a command to its end, as a shell does."""

import subprocess
from tempfile import TemporaryFile

from tests.support.launcher import launch


def kvindex(*arguments, stdin="", **environment):
    with TemporaryFile("w+") as given, TemporaryFile("w+") as out, TemporaryFile("w+") as err:
        given.write(stdin)
        given.seek(0)
        process = launch([str(each) for each in arguments], environment, given, out, err)
        try:
            status = process.wait(120)
        finally:
            process.kill()
        out.seek(0)
        err.seek(0)
        return subprocess.CompletedProcess(arguments, status, out.read(), err.read())


def assert_refused(result, cause):
    assert result.returncode == 2, result.stderr
    assert result.stdout == ""
    assert result.stderr.count("\n") == 1, result.stderr
    assert cause in result.stderr
