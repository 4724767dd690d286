"""The base of every check: a callback that works alone or inside `Guards`."""

from collections.abc import Iterable

from lightning.pytorch import Callback

from heldout_callbacks.findings import Finding, Reporter


class Check(Callback):
    def __init__(self, allow: Iterable[str] = ()) -> None:
        self.reporter = Reporter(allow)

    @property
    def findings(self) -> list[Finding]:
        return self.reporter.findings

    @property
    def not_checked(self) -> dict[str, str]:
        """The checks that could not run, each with the reason."""
        return self.reporter.not_checked
