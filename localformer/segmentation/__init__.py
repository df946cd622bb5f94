"""Semantic segmentation with mmseg (Section 4.2). Importing this registers `LocalformerBackbone` with it."""

import warnings
from contextlib import redirect_stdout

from localformer.errors import HEADLESS_OPENCV, UserError

# Silence mmseg's warnings about parts that we do not use, and about a default of its own recipe.
warnings.filterwarnings("ignore", ".*(MultiScaleDeformableAttention|avg_non_ignore)", UserWarning)
try:
    with redirect_stdout(None):
        import mmseg.datasets
        import mmseg.evaluation
        import mmseg.models  # noqa: F401
except ImportError as error:
    raise UserError(
        f"Segmentation needs mmseg, which cannot be imported ({error}). Run pip install -e '.[seg]' in the "
        f"checkout. If that names libGL, run: {HEADLESS_OPENCV}"
    ) from error

from localformer.segmentation.model import LocalformerBackbone  # noqa: E402

__all__ = ["LocalformerBackbone"]
