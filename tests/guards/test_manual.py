import re
from pathlib import Path

import heldout_callbacks

SOURCE = Path(heldout_callbacks.__file__).parent
MANUAL = Path(__file__).parents[2] / "docs" / "checks.md"


def test_the_manual_lists_every_check_and_no_other():
    code = "".join(path.read_text() for path in SOURCE.rglob("*.py"))
    raised = set(re.findall(r'[Ff]inding\(\s*"([a-z]+(?:-[a-z]+)+)"', code))
    listed = set(re.findall(r"^\| `([a-z]+(?:-[a-z]+)+)` \|", MANUAL.read_text(), re.MULTILINE))
    raised |= set(re.findall(r'_add\("([a-z-]+)"', code))
    assert len(raised) > 30 and raised <= listed
    assert {check for check in listed if f'"{check}"' not in code} - {"test-in-training"} == set()
