"""The files that a run gets when it ends."""

from distprof import export
from distprof.analysis.study import Study
from distprof.capture.run_folder import RunFolder, drafting
from distprof.contract.errors import message
from distprof.export.selection import Selection
from distprof.model.loading import load
from distprof.report import document, page, text

# What one core merges in about half a minute.
_MOST_BYTES, _MOST_RECORDS = 500 << 20, 60_000_000
_RECORDS_A_RANK = 20_000_000


def write(study: Study, folder: RunFolder, selection: Selection | None) -> None:
    """report.json comes last, since it shows others that the run is merged."""
    study.waits  # noqa: B018 - the whole team takes part, though only one member needs it below
    if selection:
        export.write(selection, "perfetto", folder.trace)
    if study.team.member == 0:
        for path, view in ((folder.page, page), (folder.report, document)):
            with drafting(path) as draft:
                draft.write_text(view.render(study), encoding="utf-8")


def finish(folder: RunFolder) -> str:
    """Returns the summary. The allocation is still held, so a long merge is left for later."""
    is_large = folder.size() > _MOST_BYTES
    job = load([folder], may_be_running=False, is_quick=is_large)
    if not is_large and job.quality.stored <= _MOST_RECORDS:
        study = Study(job)
        write(study, folder, Selection(study))
        return text.summary(study, folder.path)
    job.forget_events()
    write(study := Study(job), folder, None)
    ranks = min(64, max(4, job.quality.stored // _RECORDS_A_RANK))
    advice = (
        f"that is from the totals; for the trace: mpirun -n {ranks} distprof merge {folder.path}"
    )
    return text.summary(study, folder.path, has_trace=False) + message(advice)
