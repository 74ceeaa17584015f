"""`WindowInspection`: flags and blame for windows, whose scores depend on each other."""

from collections.abc import Sequence

import numpy as np

from trainrig.data.dependence import blocks_of
from trainrig.data.windows import RECORDING
from trainrig.formatting import percent
from trainrig.models.detector import reference
from trainrig.models.detector.recordings import LeftOut
from trainrig.tasks.base import Outputs
from trainrig.tasks.inspection import NORMAL_SCORES, Inspection, threshold_name
from trainrig.tasks.threshold import WindowThreshold, block_tail, overlap_in

BLOCK_TAILS = "normal_blocks"
"""The key of a task's `fitted` that holds each split's `block_tail`."""
MANY_ABOVE = 3
"""If so many times the rate of the normal windows lie above the threshold, a caution says so."""


class WindowInspection(Inspection):
    """An `Inspection` whose threshold is a `WindowThreshold`.

    It blames no stretch and keeps no drawing of a window, since the report draws whole recordings.
    """

    def reset(self) -> None:
        self._fitted.pop(BLOCK_TAILS, None)
        super().reset()

    def note(self, split: str, found: LeftOut) -> None:
        """Keep the scores of a split's normal windows."""
        self.calibrate(split, found.scores)
        tail = block_tail(*found)
        self._fitted[BLOCK_TAILS] = self._fitted.get(BLOCK_TAILS, {}) | {split: tail}
        self._find_threshold()

    def calibrate_on(self, split: str, scores: np.ndarray, places: Outputs) -> None:
        """Keep the scores that any finished model gives a split's windows, at `places`."""
        overlap = overlap_in(places)
        self.note(split, LeftOut(scores, blocks_of(places[RECORDING], overlap), overlap, 0))

    def cautions(self) -> list[str]:
        if not self.threshold:
            return []
        is_flattered = "val" not in self._fitted[BLOCK_TAILS] and not self._is_own_detector
        cautions = self.threshold.cautions(threshold_name(self.rate), is_flattered=is_flattered)
        scores = np.concatenate([tail["largest"] for tail in self._fitted[NORMAL_SCORES].values()])
        if (above := float(np.mean(scores > self.threshold.value))) > MANY_ABOVE * self.rate:
            cautions.append(
                f"{percent(above)} of the windows said to be normal score above the threshold when "
                "they are left out of the fit. They are taken for faults, since most of the data "
                "has none like them. If they are normal, expect that many false alarms."
            )
        return cautions

    @property
    def has_axis(self) -> bool:
        return False

    @property
    def labels(self) -> dict[str, Sequence[str]]:
        views = {"worst_view": reference.VIEWS} if self._is_own_detector else {}
        return super().labels | views

    @property
    def _is_own_detector(self) -> bool:
        """Whether the model is the `WindowDetector`, which alone scores left-out windows."""
        return bool(self._fitted.get(BLOCK_TAILS, {}).get("train", {}).get("comparisons"))

    def _find_threshold(self) -> None:
        tails = self._fitted.get(BLOCK_TAILS)
        self.threshold = WindowThreshold.of_blocks(tails, self.rate) if tails else None
