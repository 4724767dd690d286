"""What a check has to say, and how it reaches the user."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Literal

Kind = Literal["modes", "selection", "test_set", "decay", "leakage", "data"]
Severity = Literal["error", "warning", "note"]


@dataclass(frozen=True)
class Finding:
    check: str
    kind: Kind
    severity: Severity
    where: str
    message: str
    fix: str

    @property
    def waiver(self) -> str:
        return f"{self.check}:{self.where}" if self.where else self.check

    def waived_by(self, allow: Iterable[str]) -> bool:
        """A waiver names a check, or `check:place`, which also covers what lies inside."""
        return any(
            entry in (self.check, self.waiver) or self.waiver.startswith(f"{entry}.")
            for entry in allow
        )

    def __str__(self) -> str:
        place = f" {self.where}" if self.where else ""
        text = f"{self.severity} [{self.check}]{place}: {self.message}"
        if self.severity == "note":
            return f"{text}\n  fix: {self.fix}" if self.fix else text
        return f'{text}\n  fix: {self.fix}, or waive it with allow=["{self.waiver}"]'


class GuardError(RuntimeError):
    """The result would certainly be wrong."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding


class GuardWarning(UserWarning):
    """The result is wrong unless this was meant."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding


class Reporter:
    """Passes each finding on once, unless it is waived, and keeps the list."""

    def __init__(self, allow: Iterable[str] = ()) -> None:
        self.allow = (allow,) if isinstance(allow, str) else tuple(allow)
        self.findings: list[Finding] = []
        self.not_checked: dict[str, str] = {}
        # The reporter of a `Guards` on the same Trainer, which then speaks for both.
        self.bundle: Reporter | None = None
        self._merged: set[str] = set()

    def report(self, finding: Finding) -> None:
        if self._waives(finding):
            return
        new = all(finding.waiver != earlier.waiver for earlier in self.findings)
        if new:
            self.findings.append(finding)
        if self.bundle:
            self.bundle.report(finding)
        elif finding.severity == "error":
            raise GuardError(finding)
        elif finding.severity == "warning" and new:
            warnings.warn(GuardWarning(finding), stacklevel=2)

    def report_each(self, findings: Iterable[Finding | None]) -> None:
        for finding in filter(None, findings):
            self.report(finding)

    def report_merged(self, findings: Iterable[Finding]) -> None:
        """Report the places that share a fault as one finding, at the module that holds them."""
        alike: dict[tuple[bool, str], dict[str, Finding]] = {}
        for finding in findings:
            if not self._waives(finding):
                key = finding.severity == "error", finding.check  # errors last: they raise
                alike.setdefault(key, {}).setdefault(finding.where, finding)
        for (error, _), places in sorted(alike.items()):
            fresh = [f for f in places.values() if error or f.waiver not in self._merged]
            self._merged.update(finding.waiver for finding in fresh)
            if fresh:
                self.report(_merge(fresh))

    def skip(self, check: str, reason: str) -> None:
        self.not_checked.setdefault(check, reason)
        if self.bundle:
            self.bundle.skip(check, reason)

    @contextmanager
    def attempt(self, check: str) -> Iterator[None]:
        """List the check as not made if the block fails for any reason but a finding."""
        try:
            yield
        except (GuardError, GuardWarning):
            raise
        except Exception as error:
            self.skip(check, f"the check failed with {type(error).__name__}: {error}")

    def _waives(self, finding: Finding) -> bool:
        return finding.waived_by(self.allow) or bool(self.bundle and self.bundle._waives(finding))


def _merge(findings: list[Finding]) -> Finding:
    first, *others = findings
    if not others:
        return first
    levels = zip(*(finding.where.split(".") for finding in findings), strict=False)
    shared = ".".join(level[0] for level in takewhile(lambda x: len(set(x)) == 1, levels))
    names = ", ".join(finding.where for finding in findings[:2])
    more = f" and {len(findings) - 2} more" if len(findings) > 2 else ""
    return replace(first, where=shared, message=f"{first.message} Seen in {names}{more}.")
