"""`hydra/sweeper=optuna`: Optuna chooses the trials of a sweep.

Hydra's own plug-in is held to Optuna 2, and must be told the direction before it has seen a run.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal, NoReturn

import optuna
from hydra.core.override_parser.types import Override
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import TrialState
from pydantic import PositiveInt
from sqlalchemy.exc import SQLAlchemyError

from trainrig.config.compose import chooses_preset
from trainrig.config.credentials import restored
from trainrig.config.files import to_yaml
from trainrig.config.overrides import parse_overrides, with_credentials_aside
from trainrig.config.presets import Multirun
from trainrig.config.schema import Args, Settings, Text
from trainrig.errors import ConfigError
from trainrig.formatting import metric_text, suggestion
from trainrig.io.files import write_text
from trainrig.runs.comparison import HeldOut, Metric
from trainrig.runs.folder import RECORD, Folder
from trainrig.terminal import log, short

BEST = "best.yaml"
KEY = "hydra.sweeper"


class SweeperSettings(Settings):
    """The options under `hydra.sweeper`."""

    n_trials: PositiveInt
    n_jobs: PositiveInt
    direction: Literal["minimize", "maximize"] | None
    params: Args
    storage: str | None
    study_name: Text | None
    sampler: Args


def tune(hydra: Multirun, swept: Sequence[Override], folder: Path, by_loss: bool) -> str | None:
    """Run the trials into `folder`, and write `best.yaml`.

    Returns a sentence on the best trial, or None if no trial has a score.
    """
    settings = SweeperSettings.parse(hydra.sweeper_settings, KEY)
    written = parse_overrides([f"{k}={v}" for k, v in settings.params.items()], sweep=True)
    written = [with_credentials_aside(override) for override in written]
    space = _search_space([*written, *(o for o in swept if not o.is_hydra_override())])
    search, launcher = _Search(settings, space, folder, by_loss), hydra.launcher()
    for start in range(0, settings.n_trials, settings.n_jobs):
        count = min(settings.n_jobs, settings.n_trials - start)
        trials = [search.study.ask(space) for _ in range(count)]
        first_job = len(search.jobs)
        for trial in trials:
            search.jobs.setdefault(_as_overrides(trial.params), len(search.jobs))
        if new_jobs := list(search.jobs)[first_job:]:
            for returned in launcher.launch(new_jobs, initial_job_idx=first_job):
                _ = returned.return_value  # Raises what the job did not catch.
        search.tell(trials)
    if len(search.jobs) < settings.n_trials:
        log.info(f"\nOf {settings.n_trials} trials, {len(search.jobs)} differed and were trained.")
    return search.write_best()


class _Search:
    """An Optuna study, and the job that has trained each of its sets of values."""

    def __init__(
        self,
        settings: SweeperSettings,
        space: Mapping[str, BaseDistribution],
        folder: Path,
        by_loss: bool,
    ) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.settings, self.space, self.folder, self.by_loss = settings, space, folder, by_loss
        self.jobs: dict[tuple[str, ...], int] = {}
        self.metric: Metric | None = None
        self.held_out: HeldOut | None = None
        """The records on which the first trial was scored, as all others must be."""
        self.storage = _storage(restored(settings.storage, f"{KEY}.storage"))
        self.name = settings.study_name or "trainrig"
        self.has_direction = self.name in optuna.get_all_study_names(self.storage)
        if self.has_direction:
            self.study = optuna.load_study(study_name=self.name, storage=self.storage)
            self.study.sampler = _sampler(settings.sampler, len(self.study.trials))
            self._require_same_space()
        else:
            # Only a finished run tells the direction. Until then a stand-in study draws the trials.
            self.study = optuna.create_study(sampler=_sampler(settings.sampler, 0))

    def tell(self, trials: Sequence[optuna.Trial]) -> None:
        """Give the study the scores of `trials`, whose jobs have ended."""
        runs = [Folder(self.folder / str(self.jobs[_as_overrides(t.params)])) for t in trials]
        try:
            values = [self._score(run) for run in runs]
        except ConfigError:
            for trial in trials:  # A stored study must not keep them as running.
                self.study.tell(trial, state=TrialState.FAIL)
            raise
        for trial, run, value in zip(trials, runs, values, strict=True):
            if self.metric and self.held_out and math.isfinite(value):
                trial.set_user_attr("run", str(run.path))
                trial.set_user_attr("metric", self.metric.title)
                trial.set_user_attr("held_out", asdict(self.held_out))
                self.study.tell(trial, value)
            else:
                # TPE ignores a FAIL, and so draws it again as unexplored. PRUNED counts as worst.
                self.study.tell(trial, state=TrialState.PRUNED)
        if self.metric and not self.has_direction:
            earlier = self.study.trials
            self.study = optuna.create_study(
                storage=self.storage,
                sampler=_sampler(self.settings.sampler, len(earlier)),
                study_name=self.name,
                direction=self._direction(self.metric),
                load_if_exists=True,
            )
            self.study.add_trials(earlier)
            self.has_direction = True

    def write_best(self) -> str | None:
        """Write `best.yaml`, and return a sentence on the best trial, if there is one."""
        scored = self.study.get_trials(states=[TrialState.COMPLETE])
        kept = [trial for trial in scored if self._run_of(trial)]
        if not kept or not self.metric:
            log.warning("No trial has a score to tune by.")
            return None
        is_maximised = self.study.direction == optuna.study.StudyDirection.MAXIMIZE
        best = (max if is_maximised else min)(kept, key=lambda trial: trial.values[0])
        run = Folder(Path(best.user_attrs["run"]))
        write_text(self.folder / BEST, to_yaml(run.record["config"] | {"run_dir": None}))
        score = metric_text(self.metric.name, best.values[0], self.metric.unit)
        values = " ".join(line.lstrip("+") for line in _as_overrides(best.params))
        return f"Best trial: {short(run.path)}, with {self.metric.in_words} {score}: {values}"

    def _score(self, run: Folder) -> float:
        """Return a run's score, or NaN. Raises `ConfigError` if it is no match for the others'."""
        record = run.record if (run.path / RECORD).exists() else {}
        if record.get("status") != "finished":
            return math.nan
        held_out = HeldOut.of(run)
        if not (self.metric and self.held_out):
            self.metric, self.held_out = Metric.objective(record, self.by_loss), held_out
            if self.has_direction:
                self._require_same_objective(self.metric, held_out)
        if not held_out.matches(self.held_out):
            raise ConfigError(
                f"{short(run.path)} was scored on other records or another target than the first "
                "trial, so neither is the better. Tune only options that leave the split as it is."
            )
        return self.metric.value(record)

    def _direction(self, metric: Metric) -> str:
        return self.settings.direction or ("maximize" if metric.maximised else "minimize")

    def _run_of(self, trial: optuna.trial.FrozenTrial) -> Folder | None:
        """Return a trial's run, unless that was deleted, or its score is not the trial's value."""
        run = Folder(Path(trial.user_attrs.get("run", self.folder)))
        if not self.metric or not (run.path / RECORD).is_file():
            return None
        return run if math.isclose(self.metric.value(run.record), trial.values[0]) else None

    def _require_same_objective(self, metric: Metric, held_out: HeldOut) -> None:
        """A stored study's values must mean what the new ones do."""
        stored, wanted = self.study.direction.name.lower(), self._direction(metric)
        if stored != wanted:
            self._refuse_study(f"is set to {stored}, but this sweep would {wanted} {metric.title}")
        for trial in self.study.get_trials(deepcopy=False, states=[TrialState.COMPLETE]):
            noted = trial.user_attrs.get("metric")
            if noted == metric.title:
                theirs = HeldOut(**trial.user_attrs["held_out"])
            elif not noted and (run := self._run_of(trial)):  # Its run can vouch for its value.
                theirs = HeldOut.of(run)
            else:
                other = noted or "an unknown metric"
                self._refuse_study(f"holds values of {other}, but this sweep tunes {metric.title}")
            if not theirs.matches(held_out):
                self._refuse_study("was scored on other records or another target")

    def _refuse_study(self, cause: str) -> NoReturn:
        message = f"the stored study '{self.name}' {cause}. Name a new study."
        raise ConfigError(message, f"{KEY}.study_name") from None

    def _require_same_space(self) -> None:
        """Optuna cannot go on with a setting whose choices, or whose kind of range, has changed."""
        for trial in self.study.get_trials(deepcopy=False):
            for key in trial.distributions.keys() & self.space.keys():
                try:
                    optuna.distributions.check_distribution_compatibility(
                        trial.distributions[key], self.space[key]
                    )
                except ValueError:
                    self._refuse_study(f"drew {key} from other values")


def _search_space(overrides: Sequence[Override]) -> dict[str, BaseDistribution]:
    if not overrides:
        raise ConfigError(
            "name something to tune, such as 'optimizer.args.lr=tag(log,interval(1e-4,1e-1))'.",
            "hydra/sweeper",
        )
    space = {}
    for override in overrides:
        try:
            space[override.key_or_group] = _distribution(override)
        except ValueError as error:
            raise ConfigError(f"cannot be tuned: {error}", override.key_or_group) from None
    return space


def _distribution(override: Override) -> BaseDistribution:
    """Return what Optuna draws from. `interval` includes its end, and `range` does not."""
    value: Any = override.value()
    if override.is_interval_sweep():
        log_scale = "log" in value.tags
        if isinstance(value.start, int):  # Only if written as int(interval(1,9)).
            return IntDistribution(value.start, value.end, log=log_scale)
        return FloatDistribution(value.start, value.end, log=log_scale)
    if override.is_range_sweep() and isinstance(numbers := value.range(), range):
        if not numbers:
            raise ValueError("the range is empty.")
        low, high = sorted((numbers[0], numbers[-1]))
        return IntDistribution(low, high, step=abs(numbers.step))
    if override.is_sweep_override():
        return CategoricalDistribution(list(override.sweep_string_iterator()))
    return CategoricalDistribution([override.get_value_element_as_str()])


def _as_overrides(params: Mapping[str, Any]) -> tuple[str, ...]:
    """Return a trial's arguments for Hydra, which wants `++` before a key that no preset has."""
    lines = [f"{key}={value}" for key, value in params.items()]
    return tuple(
        line if chooses_preset(override) else f"++{line}"
        for line, override in zip(lines, parse_overrides(lines), strict=True)
    )


def _sampler(settings: Mapping[str, Any], trials_done: int) -> optuna.samplers.BaseSampler:
    """Build the sampler. Its seed moves on with the study, or it would draw the same again."""
    args = dict(settings)
    if isinstance(args.get("seed"), int):
        args["seed"] += trials_done
    name = args.pop("type", None)
    known = [found for found in optuna.samplers.__all__ if found.endswith("Sampler")]
    if name not in known:
        raise ConfigError(f"Optuna has no '{name}'. {suggestion(name, known)}", f"{KEY}.sampler")
    try:
        return getattr(optuna.samplers, name)(**args)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{error}.", f"{KEY}.sampler") from None


def _storage(url: str | None) -> optuna.storages.BaseStorage:
    try:
        return optuna.storages.RDBStorage(url) if url else optuna.storages.InMemoryStorage()
    except (SQLAlchemyError, ImportError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise ConfigError(f"cannot open it: {cause}", f"{KEY}.storage") from None
