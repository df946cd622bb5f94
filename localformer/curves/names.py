"""The names of the curves, which a command can check without torch.

A name is a curve and then any symmetries of the square and `reversed`, as in `hilbert_rot90_reversed`. A model may
take several curves in turn, as in `zigzag+column`.
"""

import re
from typing import NamedTuple

BUILT_IN = ("zigzag", "hilbert", "morton", "snake", "random", "column", "spiral", "diagonal", "peano")
SHUFFLE = "shuffle"  # a random order that follows the run's seed. `shuffle3` is that of seed 3
SHUFFLED_ROWS = "shuffled_rows"


class Symmetry(NamedTuple):
    """What is done to a drawing of the curve, in this order."""

    transpose: bool
    flip_rows: bool  # top and bottom change places
    flip_columns: bool  # left and right change places

    def then(self, other: "Symmetry") -> "Symmetry":
        """This one, and after it `other`. Transposing turns an earlier flip of rows into one of columns."""
        rows, columns = (self.flip_columns, self.flip_rows) if other.transpose else self[1:]
        return Symmetry(
            self.transpose != other.transpose, rows != other.flip_rows, columns != other.flip_columns
        )


IDENTITY = Symmetry(False, False, False)
SYMMETRIES = {  # the other seven. Rotations are anticlockwise, as in `torch.rot90`
    "rot90": Symmetry(True, True, False),
    "rot180": Symmetry(False, True, True),
    "rot270": Symmetry(True, False, True),
    "fliplr": Symmetry(False, False, True),
    "flipud": Symmetry(False, True, False),
    "transposed": Symmetry(True, False, False),
    "antitransposed": Symmetry(True, True, True),
}


class Name(NamedTuple):
    """One curve. The base is not checked, since it may be a user's curve."""

    base: str
    symmetry: Symmetry = IDENTITY
    backwards: bool = False

    def __str__(self) -> str:
        suffixes = [suffix for suffix, symmetry in SYMMETRIES.items() if symmetry == self.symmetry]
        return "_".join([self.base, *suffixes, *(["reversed"] if self.backwards else [])])


def split_name(name: str) -> Name:
    """Variants compose, from left to right. So `hilbert_reversed_reversed` is `hilbert`."""
    base, symmetry, backwards = name, IDENTITY, False
    while True:
        rest, _, suffix = base.rpartition("_")
        if rest and suffix == "reversed":
            backwards = not backwards
        elif rest and suffix in SYMMETRIES:
            symmetry = SYMMETRIES[suffix].then(symmetry)
        else:
            return Name(base, symmetry, backwards)
        base = rest


def in_turn(curves: str) -> list[str]:
    """The one curve of `hilbert`, or the two of `zigzag+column`."""
    return curves.split("+")


def shortest(curves: str) -> str:
    """The canonical spelling of each curve, so that two spellings name the same run."""
    return "+".join(str(split_name(name)) for name in in_turn(curves))


def renamed(curves: str, old: str, new: str) -> str:
    """Replace the base curve `old` by `new`, keeping the variant suffixes."""
    names = map(split_name, in_turn(curves))
    return "+".join(str(name._replace(base=new) if name.base == old else name) for name in names)


def window_side(base: str) -> int | None:
    """7 for `local7`, and None for any other curve."""
    found = re.fullmatch(r"local([1-9][0-9]*)", base)
    return int(found[1]) if found else None


def is_provided(base: str) -> bool:
    """Whether the name needs no module of the user's. Outside `BUILT_IN`, a user's curve of that name has priority."""
    is_numbered = shuffle_seed(base) is not None or window_side(base) is not None
    return base in (*BUILT_IN, SHUFFLED_ROWS) or is_numbered


def shuffle_seed(base: str) -> int | None:
    """3 for `shuffle3`, and None for any other curve."""
    found = re.fullmatch(rf"{SHUFFLE}(0|[1-9][0-9]*)", base)
    return int(found[1]) if found else None
