"""Edited copies of the scripts. An edit names identifiers, and does not depend on the text of a source line."""

import importlib.util
import re
import sys
import tarfile
import textwrap
from pathlib import Path

STORED = Path(__file__).parent / "stored"
DIVIDER = "# The algorithm ends here"


def import_source(source, name):
    path = Path(f"{name}.py").resolve()
    path.write_text(source)
    sys.modules[name] = module = importlib.util.module_from_spec(importlib.util.spec_from_file_location(name, path))
    exec(compile(source, path, "exec"), vars(module))
    return module


def make_copy(script, definitions="", renames=None, name="mine"):
    """Writes and imports a copy in the working directory, with definitions added at the divider."""
    source = Path(script.__file__).read_text().replace(DIVIDER, f"{textwrap.dedent(definitions)}\n{DIVIDER}")
    for old_token, new_token in (renames or {}).items():
        source, count = re.subn(rf"\b{re.escape(old_token)}\b", new_token, source)
        assert count, old_token
    return import_source(source, name)


def extend_agent(script, init="pass", update="pass", definitions="", **kwargs):
    """A copy that runs the statements in init after Agent.__init__, and those in update before Agent.update."""

    def indent(statements):
        return textwrap.indent(textwrap.dedent(statements).strip(), " " * 8)

    subclass = (
        "class Agent(Agent):\n"
        f"    def __init__(self, env, args, device):\n        super().__init__(env, args, device)\n{indent(init)}\n"
        f"    def update(self, step):\n{indent(update)}\n        super().update(step)\n"
    )
    return make_copy(script, f"{textwrap.dedent(definitions)}\n{subclass}", **kwargs)


def make_released_copy(script, name="mine"):
    """An unedited copy of the script as version 0.3.0 had it."""
    with tarfile.open(STORED / "scripts-0.3.0.tar.xz") as archive:
        return import_source(archive.extractfile(f"{script.__name__}.py").read().decode(), name)
