"""A fine-tuned language model, as a folder that transformers loads."""

import os
import shutil
from pathlib import Path

from heldout.data.encode.chat import ChatEncoder
from heldout.errors import UserError
from heldout.files import Place
from heldout.models import hub
from heldout.runs import parts
from heldout.runs.store import checkpoints
from heldout.runs.store.folder import Run


def export(path: Place, out: Place) -> Path:
    """Write an `sft` run's best weights, with any adapters merged, and its tokenizer to `out`.

    `out` must be absent or empty. It appears whole or not at all.
    """
    run, out = Run.open(path), Path(out)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} exists and is not an empty folder.\n  Name another.")
    checkpoint = checkpoints.read(run.best)
    fitted = checkpoint["heldout"]["fitted"]
    if not fitted or fitted["modality"] != "sft":
        raise UserError(
            f"{run} is no sft run, and only those are exported.\n"
            f"  Load it in Python: heldout.load({str(run)!r})"
        )
    encoder = ChatEncoder.from_state(fitted["encoder"])
    model = parts.restored(checkpoint, run).get_submodule("net").merged()  # type: ignore[operator]
    model.generation_config.eos_token_id = encoder.end_ids  # so that it stops as it has learned to

    place = out.resolve()
    partial = place.with_name(f".{place.name}.{os.getpid()}.partial")
    try:
        with hub.quietly():
            model.save_pretrained(partial)
            encoder.tokenizer.save_pretrained(partial)
        partial.replace(place)
    except OSError as error:
        raise UserError(
            f"cannot write {out}: {error.strerror}.\n  Free some space or fix the permissions."
        ) from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return out
