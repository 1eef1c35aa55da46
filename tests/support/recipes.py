"""The docs' code, and an environment to run it in."""

import os
import re
import subprocess
import sys

from .deployment import ROOT, binary, environment


def blocks(page, language):
    found = re.findall(rf"^```{language}\n(.*?)^```$", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    assert found, f"{page} has no {language} block"
    return found


def user_environment(home):
    """An environment with the binary under test, and this Python, first on its path."""
    (home / "bin").mkdir()
    (home / "bin/statehouse").symlink_to(binary())
    path = os.pathsep.join([str(home / "bin"), os.path.dirname(sys.executable), os.environ["PATH"]])
    return environment({"PATH": path, "STATEHOUSE_STATE_DIR": str(home / "state")})


class Shell:
    """Runs scripts in one folder, each to its end or its first failure."""

    def __init__(self, folder, env):
        self.folder, self.env = folder, env

    def __call__(self, script, variables=None, check=True):
        result = subprocess.run(
            ["bash", "-eo", "pipefail", "-c", script],
            cwd=self.folder,
            env=self.env | (variables or {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert not check or result.returncode == 0, f"{script}\n{result.stdout}\n{result.stderr}"
        return result
