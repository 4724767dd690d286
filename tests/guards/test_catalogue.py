import re
from pathlib import Path

import heldout_callbacks
from heldout_callbacks.catalogue import CHECKS

SOURCE = Path(heldout_callbacks.__file__).parent


def test_the_catalogue_lists_every_check_and_no_other():
    code = "".join(p.read_text() for p in SOURCE.rglob("*.py") if p.name != "catalogue.py")
    raised = set(re.findall(r'(?:[Ff]inding|warning)\(\s*"([a-z]+(?:-[a-z]+)+)"', code))
    assert len(raised) > 50 and raised <= CHECKS.keys()
    assert [check for check in CHECKS if f'"{check}"' not in code] == []
