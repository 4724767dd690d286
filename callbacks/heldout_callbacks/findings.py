"""The findings that checks report, and how they reach the user."""

import uuid
import warnings
import weakref
from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from itertools import takewhile
from typing import Any, ClassVar, Literal, Self, get_args

from heldout_callbacks import journal

Kind = Literal["modes", "selection", "test_set", "decay", "leakage", "training", "data"]
Severity = Literal["error", "warning", "note"]
SEVERITIES = get_args(Severity)  # the gravest first


@dataclass(frozen=True)
class Finding:
    """One fault, in one place.

    Args:
        check: The stable id of the check.
        kind: The family that the check belongs to.
        severity: "error" if the run's result is certainly wrong, "warning" if it is wrong unless
            the behaviour is intended, else "note".
        where: The module, key, column or split, or "".
        message: What was seen.
        fix: What to do.

    Example:
        >>> Finding("rows-dropped", "test_set", "warning", "val", "...", "...").waiver
        'rows-dropped:val'
    """

    check: str
    kind: Kind
    severity: Severity
    where: str
    message: str
    fix: str

    @property
    def waiver(self) -> str:
        """The entry for `allow` that waives this finding and no other."""
        return f"{self.check}:{self.where}" if self.where else self.check

    def waived_by(self, allow: Iterable[str]) -> bool:
        """Whether `allow` names the check, or `check:place` for this place or a parent module."""
        names = self.check, self.waiver
        return any(entry in names or self.waiver.startswith(f"{entry}.") for entry in allow)

    def __str__(self) -> str:
        return self.describe(f'allow=["{self.waiver}"]')

    def describe(self, how_to_waive: str) -> str:
        """The finding as it is printed."""
        place = f" {self.where}" if self.where else ""
        text = f"{self.severity} [{self.check}]{place}: {self.message}"
        if self.severity == "note":
            return f"{text}\n  fix: {self.fix}" if self.fix else text
        return f"{text}\n  fix: {self.fix}, or waive it with {how_to_waive}"


class GuardError(RuntimeError):
    """Raised where the result would certainly be wrong.

    Args:
        finding: The fault, which is kept as `.finding`.

    Example:
        try:
            trainer.fit(model)
        except GuardError as error:
            print(error.finding.check)
    """

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding


class GuardWarning(UserWarning):
    """Issued where the result is wrong, unless the behaviour is intended.

    Args:
        finding: The fault, which is kept as `.finding`.

    Example:
        warnings.simplefilter("error", GuardWarning)  # every warning is fatal
    """

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding


class Reporter:
    """Raises, warns of or lists each finding once, unless it is waived.

    Under `heldout check` it neither raises nor warns, but writes to that command's journal.

    Args:
        allow: The waivers.
    """

    # Libraries train with a copy of their callbacks, and the user holds the original.
    _originals: ClassVar[MutableMapping[str, "Reporter"]] = weakref.WeakValueDictionary()

    def __init__(self, allow: Iterable[str] = ()) -> None:
        self.allow = (allow,) if isinstance(allow, str) else tuple(allow)
        self.findings: list[Finding] = []
        self.not_checked: dict[str, str] = {}
        # The reporter of a `Guards` on the same Trainer, which then reports for both.
        self.bundle: Reporter | None = None
        self._warned: set[str] = set()
        self._merged: dict[str, Finding] = {}
        self._id = uuid.uuid4().hex
        self._originals[self._id] = self
        self.begin_fit()

    def begin_fit(self) -> None:
        """Start the tally for a fit's closing line."""
        self.found_in_fit: dict[str, Finding] = {}
        self.skipped_in_fit: dict[str, str] = {}
        self.left_out: set[str] = set()  # the ids of the checks that were not made

    def report(self, finding: Finding) -> None:
        if self.waives(finding):
            return
        self.found_in_fit[finding.waiver] = finding
        for reporter in (self, self._originals.get(self._id, self)):
            if not any(_is_same(finding, earlier) for earlier in reporter.findings):
                reporter.findings.append(finding)
        if self.bundle:
            self.bundle.report(finding)
        elif journal.is_open():
            journal.write(finding=asdict(finding))
        elif finding.severity == "error":
            raise GuardError(finding)
        elif finding.severity == "warning" and finding.waiver not in self._warned:
            self._warned.add(finding.waiver)
            warnings.warn(GuardWarning(finding), stacklevel=2)

    def report_each(self, findings: Iterable[Finding | None]) -> None:
        for finding in filter(None, findings):
            self.report(finding)

    def report_merged(self, findings: Iterable[Finding]) -> None:
        """Report findings of the same check and severity as one, at their common parent module."""
        alike: dict[tuple[bool, str, str], dict[str, Finding]] = {}
        for finding in findings:
            if not self.waives(finding):  # errors sort last, since they raise
                key = finding.severity == "error", finding.severity, finding.check
                alike.setdefault(key, {}).setdefault(finding.where, finding)
        for (_, severity, _), places in sorted(alike.items()):
            keys = {f"{severity} {finding.waiver}": finding for finding in places.values()}
            fresh = [key for key in keys if key not in self._merged]
            if fresh:
                self._merged |= dict.fromkeys(fresh, _merge([keys[key] for key in fresh]))
            self.report_each(dict.fromkeys(self._merged[key] for key in keys))

    def skip(self, name: str, reason: str, covers: Iterable[str] = ()) -> None:
        """List `name` as not checked. `covers` gives the ids of the checks that it stands for."""
        for reporter in (self, self._originals.get(self._id, self)):
            reporter.not_checked.setdefault(name, reason)
        self.skipped_in_fit.setdefault(name, reason)
        self.left_out.update([name, *covers])
        if self.bundle:
            self.bundle.skip(name, reason, covers)
        else:
            journal.write(not_checked={name: reason})

    @contextmanager
    def attempt(self, name: str, covers: Iterable[str] = ()) -> Iterator[None]:
        """List the check as not made if the block fails for any reason but a finding."""
        try:
            yield
        except (GuardError, GuardWarning):
            raise
        except Exception as error:
            self.skip(name, f"the check failed with {type(error).__name__}: {error}", covers)

    def waives(self, finding: Finding) -> bool:
        return finding.waived_by(self.allow) or bool(self.bundle and self.bundle.waives(finding))

    def state(self) -> dict[str, Any]:
        """The reporter as plain values, which `torch.load(weights_only=True)` accepts."""
        return {
            "id": self._id,
            "allow": list(self.allow),
            "findings": list(map(asdict, self.findings)),
            "not_checked": dict(self.not_checked),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        reporter = cls(state["allow"])
        reporter._id, reporter.not_checked = state["id"], dict(state["not_checked"])
        reporter.findings = [Finding(**finding) for finding in state["findings"]]
        return reporter


def listed(names: Iterable[str], most: int = 10) -> str:
    """Join the first `most` names, as in "a, b and 3 more"."""
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")


def quoted(names: Iterable[str]) -> str:
    """As `listed`, but in quotes, since a user's own words may hold commas."""
    return listed(map(repr, names), 5)


def summary_line(checks: int, findings: Iterable[Finding], not_checked: dict[str, str]) -> str:
    """How many checks ran, what they found, and what could not be checked and why."""
    found = []
    findings = list(findings)
    for severity in SEVERITIES:
        ids = [finding.check for finding in findings if finding.severity == severity]
        if ids:
            plural = "s" if len(ids) > 1 else ""
            found.append(f"{len(ids)} {severity}{plural} ({', '.join(dict.fromkeys(ids))})")
    line = f"Guards: {checks} checks ran and found {', '.join(found) or 'nothing'}."
    if not not_checked:
        return line
    skipped = "; ".join(f"{name} ({' '.join(why.split())})" for name, why in not_checked.items())
    return f"{line} Not checked: {skipped}."


def shared_prefix(paths: Iterable[str]) -> str:
    """The leading parts that dotted names have in common: "net" for "net.1" and "net.12"."""
    levels = zip(*(path.split(".") for path in paths), strict=False)
    return ".".join(level[0] for level in takewhile(lambda parts: len(set(parts)) == 1, levels))


def _is_same(finding: Finding, other: Finding) -> bool:
    return (finding.waiver, finding.severity) == (other.waiver, other.severity)


def _merge(findings: list[Finding]) -> Finding:
    first, *others = findings
    if not others:
        return first
    shared = shared_prefix(finding.where for finding in findings)
    names = listed((finding.where for finding in findings), 2)
    return replace(first, where=shared, message=f"{first.message} Seen in {names}.")
