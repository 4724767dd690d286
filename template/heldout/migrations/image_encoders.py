"""The state of an image encoder of release 0.1.0, with what later releases added."""

import math
from typing import Any


def upgraded_images(state: dict[str, Any]) -> dict[str, Any]:
    """Fill in missing keys. Release 0.1.0 kept no bit depths, but used mode F above 8 bits."""
    is_deep = state["form"]["mode"] == "F"
    depths = state.get("depths") or (("16-bit", "floating-point") if is_deep else ("8-bit",))
    return {"pretrained": None, "brightness": (-math.inf, math.inf), **state, "depths": depths}
