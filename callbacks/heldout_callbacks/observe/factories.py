"""The entry points through which `heldout check` adds the guards to a script that it runs."""

import json
import os

from heldout_callbacks import journal
from heldout_callbacks.guards import FABRIC, Guards

_made: list[Guards] = []


def for_trainer() -> list[Guards]:
    """One object serves a process's Trainers in turn, since one may test what another fitted."""
    if not journal.is_open():
        return []
    if all(guards._busy for guards in _made):  # none yet, or a Trainer within another's hook
        _made.append(Guards(unlock_test=True, allow=json.loads(os.environ[journal.ALLOW])))
    return [next(guards for guards in _made if not guards._busy)]


def for_fabric() -> list[Guards]:
    if journal.is_open():
        journal.write(not_checked={"Fabric": FABRIC})
    return []
