"""Tell whether a score is better than that of always predicting one class."""

import math
from collections.abc import Sequence
from typing import NamedTuple


class Chance(NamedTuple):
    score: float  # of the best constant answer on the validation labels, in percent
    images: int  # that were scored

    @property
    def error(self) -> float:
        """The standard error of an accuracy at chance level, in percentage points."""
        return math.sqrt(self.score * (100 - self.score) / self.images)

    @property
    def margin(self) -> float:
        """Two standard errors and at least 2 points, but at most a quarter of the way from chance to 100."""
        return min(max(2 * self.error, 2), (100 - self.score) / 4)

    def is_near(self, score: float) -> bool:
        return score < self.score + self.margin

    def is_beaten(self, score: float) -> bool:
        """Whether a score is clearly above chance. A score can be neither this nor `is_near`."""
        return score - self.score > max(2 * self.margin, 3 * self.error)


def constant_top1(images: Sequence[int]) -> float:
    """The top-1 of always answering the commonest class. `images` has each class's count."""
    return 100 * max(images) / sum(images)


def constant_miou(pixels: Sequence[int]) -> float:
    """The mIoU of painting every pixel with the commonest class. Each other class that occurs then scores 0."""
    return constant_top1(pixels) / sum(count > 0 for count in pixels)
