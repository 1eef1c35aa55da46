"""The docs' code, and an environment to run it in."""

import os
import re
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
