"""The state of an image encoder of release 0.1.0, with what later releases added."""

import math
from typing import Any


def upgraded_images(state: dict[str, Any]) -> dict[str, Any]:
    """That release kept no bit depths, but chose mode F for any above 8 bits."""
    is_deep = state["form"]["mode"] == "F"
    depths = state.get("depths") or (("16-bit", "floating-point") if is_deep else ("8-bit",))
    return {"pretrained": None, "brightness": (-math.inf, math.inf), **state, "depths": depths}
