"""The cells that summarise seeds: means and paired differences, and their marks."""

import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations, product
from typing import NamedTuple

from localformer.config.schema import RunConfig
from localformer.intervals import paired_difference
from localformer.provenance.versions import changes, other_code
from localformer.reports.sheet import Cell
from localformer.runs.chance import Chance
from localformer.runs.record import Kind, RunRecord, distinct

NOT_RUN = "not run"
OTHER_IMAGES = "scored on different images"
OTHER_CODE = "other code"
OTHER_ORDER = "other order"
ACCEPTED = "accepted change"
ABOUT_ACCEPTED = "It rests on a change of the code that localformer-accept has declared harmless."
NO_SPREAD = "A difference has no interval if every seed gave the same one, which shows no spread. Add seeds."


FAR = 4  # standard deviations


class Scored(NamedTuple):
    value: float
    record: RunRecord  # of the run or the evaluation that gave the value


def dead_seeds(by_seed: Mapping[int, RunRecord]) -> set[int]:
    """The seeds left out of means: those that collapsed, and those near chance and far below the seeds that learned."""
    collapsed = {seed for seed, each in by_seed.items() if each.collapse}
    trained = {seed: each for seed, each in by_seed.items() if isinstance(each.config, RunConfig)}
    sound = {seed: each for seed, each in trained.items() if seed not in collapsed}
    others = [each for each in sound.values() if not each.is_near_chance]
    if not any(each.chance.is_beaten(each.score) for each in others):
        return collapsed
    scores = [each.score for each in others]
    mean = statistics.fmean(scores)
    # A few seeds can agree by luck, so the spread is at least the error of one score on this many images.
    spread = max(statistics.stdev(scores) if others[1:] else 0, Chance(mean, others[0].chance.images).error)
    far_below = (seed for seed, each in sound.items() if mean - each.score > FAR * spread)
    return collapsed.union(seed for seed in far_below if sound[seed].is_near_chance)


def counted(by_seed: Mapping[int, Scored]) -> dict[int, Scored]:
    dead = dead_seeds({seed: each.record for seed, each in by_seed.items()})
    return {seed: each for seed, each in by_seed.items() if seed not in dead}


def chance_marks(*rows: Mapping[int, RunRecord]) -> list[str]:
    """The marks that count the collapsed, dead and near-chance seeds in `rows`."""
    dead = [dead_seeds(row) for row in rows]
    near = [{seed for seed, each in row.items() if each.is_near_chance} for row in rows]
    collapsed = sum(bool(each.collapse) for row in rows for each in row.values())
    counts = {
        "collapsed": collapsed,
        "dead and left out": sum(map(len, dead)) - collapsed,
        "near chance": sum(len(seeds - left_out) for seeds, left_out in zip(near, dead, strict=True)),
    }
    return [f"{count} {words}" for words, count in counts.items() if count]


def _marks(*rows: Mapping[int, Scored]) -> list[str]:
    return chance_marks(*({seed: each.record for seed, each in row.items()} for row in rows))


def _records(by_seed: Mapping[int, Scored]) -> list[RunRecord]:
    return [each.record for each in counted(by_seed).values()]


def mean_cell(by_seed: Mapping[int, Scored]) -> Cell | str:
    if not (values := [each.value for each in counted(by_seed).values()]):
        return ", ".join(_marks(by_seed)) or NOT_RUN
    if not _on_same_images(by_seed.values()):
        return OTHER_IMAGES
    mean, count = statistics.fmean(values), len(values)
    spread = statistics.stdev(values) if count > 1 else None
    text = f"{mean:.2f}{'' if spread is None else f' ± {spread:.2f}'} (n={count})"
    return with_code_marks(Cell(text, mean, spread, n=count).marked(*_marks(by_seed)), _records(by_seed))


def difference_cell(first: Mapping[int, Scored], second: Mapping[int, Scored]) -> Cell | str:
    """`first` minus `second`, over the seeds that count in both."""
    if not (first and second):
        return NOT_RUN
    if not _on_same_images([*first.values(), *second.values()]):
        return OTHER_IMAGES
    if not (seeds := sorted(counted(first).keys() & counted(second).keys())):
        return "no seed in common"
    mean, low, high, count = paired_difference(*([side[s].value for s in seeds] for side in (first, second)))
    # Scores are counts, so the gaps can be equal by luck.
    if low is not None and high is not None and high - low < 1e-9:
        low = high = None
    interval = "" if low is None else f" [{low:+z.2f}, {high:+z.2f}]"
    cell = Cell(f"{mean:+z.2f}{interval} (n={count})", mean, None, low, high, count)
    if low is None and count > 1:
        cell = cell._replace(notes=(NO_SPREAD,))
    return with_code_marks(cell.marked(*_marks(first, second)), _records(first), _records(second))


def with_code_marks(cell: Cell, *rows: Iterable[RunRecord]) -> Cell:
    """Mark a number whose runs are outdated, differ in their code, or rely on a change that was declared harmless."""
    seeds = [list(row) for row in rows]
    versions = [[each.version for each in distinct(row) if each.version] for row in seeds]
    pairs = list(product(*versions)) if len(rows) == 2 else []
    found = [code for there, here in pairs if (code := other_code(there, here, shared_only=True))]
    is_accepted = (
        any(len({each.digest for each in row}) > 1 for row in versions)
        or any("resumed_with" in each.details for row in seeds for each in row)
        or (not found and any(changes(there.code, here.code, shared_only=True) for there, here in pairs))
    )
    marks = {OTHER_CODE: bool(found), ACCEPTED: is_accepted}
    notes = [f"The two sides were made with other code. What differs: {code}." for code in found]
    if len(rows) == 2 and any(
        first.facts.differences(second.facts, Kind.ORDER) for first, second in product(*map(distinct, seeds))
    ):
        marks[OTHER_ORDER] = True
        notes.append("The two sides read other orders under the name of one curve.")
    notes += [ABOUT_ACCEPTED] if is_accepted else []
    records = [each for row in seeds for each in row]
    outdated = [each.outdated for each in records if each.outdated]
    marks |= {each.mark: True for each in outdated}
    notes += [*(each.note for each in outdated), *_library_notes(records)]
    marked = cell.marked(*(mark for mark, holds in marks.items() if holds and mark not in cell.marks))
    return marked._replace(notes=tuple(dict.fromkeys([*cell.notes, *notes])))


def _library_notes(records: Sequence[RunRecord]) -> Iterator[str]:
    for library in ("torch", "timm"):
        versions = sorted({each.details.get("versions", {}).get(library) for each in records} - {None})
        if len(versions) > 1:
            yield f"Its runs were made under different versions of {library}: {', '.join(versions)}."


def _on_same_images(scores: Iterable[Scored]) -> bool:
    pairs = combinations(distinct(each.record for each in scores), 2)
    return not any(first.facts.differences(second.facts, Kind.SCORED_IMAGES) for first, second in pairs)
