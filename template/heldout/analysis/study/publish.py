"""Show a finished study: as a page, in W&B, and as a few lines of text."""

from heldout.analysis.study.results import Study
from heldout.analysis.study.wandb_summary import publish_study
from heldout.errors import UserError
from heldout.files import write_text
from heldout.reports import study as report
from heldout.reports import terminal
from heldout.runs.store import summaries


def publish(study: Study) -> Study:
    if study.winner is None:
        raise UserError(f"every arm failed. The baseline: {study.arms[0].error}")
    plain = study.to_json()
    histories = [[] if arm.error else [run.history for run in arm.runs] for arm in study.arms]
    write_text(study.folder / "report.html", report.render(plain, histories))
    if study.final and not (study.final.path / "report.html").exists():
        summaries.write_report(study.final)  # of all the runs, the one that will be opened
    url = publish_study(study)
    if url:
        terminal.say(f"W&B:  {url}")
    terminal.say(report.text(plain))
    return study
