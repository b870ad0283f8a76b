import os
import subprocess
import sys


def regblock_command(*arguments, status=0, **environment):
    """Run the command line in a new process, and check its exit status."""
    command = [sys.executable, "-m", "regblock", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done
