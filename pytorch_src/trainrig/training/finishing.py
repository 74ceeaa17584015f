"""After the loop: the best model, its scores, and the report."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from trainrig.data import Loader
from trainrig.predictor import Predictor, saving
from trainrig.predictor.evaluation import decoded, evaluate
from trainrig.report.scores import contest, gain, verdict
from trainrig.runs.folder import REPORT, Folder
from trainrig.tasks import Outputs
from trainrig.terminal import log, short
from trainrig.training.loop import Loop


def keep_best_model(loop: Loop, run: Folder) -> Predictor:
    """Write `model/` from the best epoch, and return it as inference would load it."""
    predictor = saving.restore(saving.describe(loop.predictor), loop.best_tensors)
    predictor.to(loop.predictor.device)
    subsets = _subsets(loop.training.loader, ("train", "val"))

    def outputs_of(subset: Loader) -> Iterable[Outputs]:
        return (outputs for _, _, outputs in decoded(predictor, subset))

    passes: dict[str, Callable[[], Iterable[Outputs]]] = {
        split: partial(outputs_of, subset) for split, subset in subsets.items()
    }
    predictor.task.calibrate(passes, {split: len(s.indices) for split, s in subsets.items()})
    saving.save_model(predictor, run.path / "model")
    monitor = {"monitor": loop.monitor.key, "maximised": loop.monitor.maximised}
    run.note(best=monitor | loop.progress.best)
    return predictor


def finish(loop: Loop, run: Folder, warnings: Sequence[str], *, report: bool) -> None:
    progress, loader = loop.progress, loop.training.loader
    if loop.has_stalled and progress.epoch < loop.settings.epochs:
        log.info(
            f"Stopped early: {loop.monitor.key} has not improved for "
            f"{progress.epoch - progress.last_gain} epochs (trainer.early_stopping)."
        )
    elif progress.ended and progress.step:
        log.info(f"A callback stopped the training at step {progress.step}.")
    predictor = keep_best_model(loop, run)
    for caution in predictor.task.cautions():
        log.warning(caution)

    subsets = _subsets(loader, ("test", "val")) or _subsets(loader, ("train",))
    evaluations = {split: evaluate(predictor, subset) for split, subset in subsets.items()}
    run.note(scores={split: evaluation.scores() for split, evaluation in evaluations.items()})
    split, shown = next(iter(evaluations.items()))
    rival = importance = None
    if report:
        from trainrig.report.importance import permutation_importance
        from trainrig.report.reports import report_on
        from trainrig.report.rival import rival_scores

        if split != "train":
            rival = rival_scores(predictor, _subsets(loader, ["train"])["train"], subsets[split])
        seen = progress.epoch * len(loader.indices)
        importance = permutation_importance(predictor, subsets[split], seen)
    run.note(rival=rival, importance=importance)
    if report:
        report_on(run, predictor.task, loader.source, evaluations, warnings)
    else:
        (run.path / REPORT).unlink(missing_ok=True)  # It would be of the run before its resume.

    kept = f"Kept epoch {progress.best_epoch} of {progress.epoch}, by {loop.monitor.key}."
    log.info(f"{kept if progress.step else 'The model needs no optimizer steps.'}\n")
    for finding in (
        *gain(predictor.task, run.record, split, shown.scores()),
        *predictor.task.findings(shown.outputs),
        *contest(predictor.task, shown.scores(), rival),
    ):
        log.info(finding)
    log.info(f"Score: {verdict(predictor.task, split, shown.scores(), loader.source)}")
    if report:
        log.info(f"Report: {short(run.path / REPORT)}")


def _subsets(loader: Loader, splits: Sequence[str]) -> dict[str, Loader]:
    return {split: subset for split in splits if (subset := loader.subset(split))}
