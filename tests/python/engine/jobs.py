"""What the tests of ranks and of replicas share."""

import base64
import contextlib
from pathlib import Path

from support import FIXTURES

# Open MPI then does not probe for network cards.
ONLY_THIS_MACHINE = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,vader"}


def question_about(image):
    data = base64.b64encode((FIXTURES / "images" / image).read_bytes()).decode()
    part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
    return [{"role": "user", "content": [part, {"type": "text", "text": "What is this?"}]}]


def processes_under(pid):
    """Gives each living descendant's pid and name."""
    found = {}
    for task in Path(f"/proc/{pid}/task").glob("*"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            for child in map(int, (task / "children").read_text().split()):
                found[child] = Path(f"/proc/{child}/comm").read_text().strip()
                found |= processes_under(child)
    return found


def is_gone(pid):
    try:
        return ") Z " in Path(f"/proc/{pid}/stat").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return True
