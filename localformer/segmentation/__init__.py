"""Semantic segmentation with mmseg (Section 4.2). Importing this registers `LocalformerBackbone` with it."""

import warnings
from contextlib import redirect_stdout

from localformer.errors import UserError

# mmseg's remarks on parts that we do not use, and on a default of its own recipe.
warnings.filterwarnings("ignore", ".*(MultiScaleDeformableAttention|avg_non_ignore)", UserWarning)
try:
    with redirect_stdout(None):
        import mmseg.datasets
        import mmseg.evaluation
        import mmseg.models  # noqa: F401
except ImportError as error:
    raise UserError(
        f"Segmentation needs mmseg, which cannot be imported ({error}). Run pip install -e '.[seg]' in the "
        "checkout. Its OpenCV also needs libGL: on Debian, the packages libgl1 and libglib2.0-0."
    ) from error

from localformer.segmentation.backbone import LocalformerBackbone  # noqa: E402

__all__ = ["LocalformerBackbone"]
