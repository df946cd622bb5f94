"""A user's ablations in a table: each is an added row below every row whose model it can change."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from localformer.config.schema import RunConfig
from localformer.errors import require
from localformer.user_modules import import_modules
from paper.layout import Arm, Layout, Row, Section, Training
from paper.plan import Planner

KEY, ARGUMENTS = "model.ablation", "model.ablation_args."


class Ablation(NamedTuple):
    name: str
    arguments: tuple[str, ...] = ()  # each as KEY=VALUE

    @property
    def label(self) -> str:
        return " ".join([self.name, *self.arguments])

    @property
    def overrides(self) -> tuple[str, ...]:
        return (f"{KEY}={self.name}", *(f"+{ARGUMENTS}{each}" for each in self.arguments))


@dataclass
class Trials:
    """Tries ablations on the models of a table, before anything is trained."""

    plan: Planner
    errors: dict[tuple[Ablation, str], str | None] = field(default_factory=dict)  # by ablation and model

    def applies(self, ablation: Ablation, arm: Arm) -> bool:
        training = arm if isinstance(arm, Training) else arm.of
        config = self.plan.job(ablated(training, ablation), 0).config
        if (key := (ablation, repr(config.model))) not in self.errors:
            self.errors[key] = _error(config)
        return self.errors[key] is None

    def check_each_applies(self) -> None:
        for ablation in dict.fromkeys(ablation for ablation, _ in self.errors):
            errors = [error for (each, _), error in self.errors.items() if each == ablation]
            require(
                None in errors,
                "\n".join([f"{ablation.label} applies to no row.", *map(str, dict.fromkeys(errors))]),
            )

    def notes(self) -> list[str]:
        return [f"No row is added for {error}" for error in dict.fromkeys(self.errors.values()) if error]


def _error(config: RunConfig) -> str | None:
    from localformer.ablations import DoesNotApply  # these need torch
    from localformer.weights.transfer import choose_architecture

    import_modules(config.imports)
    try:
        choose_architecture(config.model, "zigzag", config.dataset.image_size, 2, None).skeleton  # noqa: B018
    except DoesNotApply as error:
        return f"{config.model.name}. {error}"
    return None


def ablated(arm: Arm, ablation: Ablation) -> Arm:
    """The runs that it starts from or scores are ablated too."""
    if isinstance(arm, Training):
        return _ablated(arm, ablation)
    return replace(arm, of=_ablated(arm.of, ablation))


def _ablated(arm: Training, ablation: Ablation) -> Training:
    return replace(
        arm, overrides=(*arm.overrides, *ablation.overrides), init=arm.init and _ablated(arm.init, ablation)
    )


def with_ablations(layout: Layout, ablations: Sequence[Ablation], trials: Trials) -> Layout:
    return replace(layout, sections=[_section(each, ablations, trials) for each in layout.sections])


def _section(section: Section, ablations: Sequence[Ablation], trials: Trials) -> Section:
    rows, moved, pairs = list[Row](), list[int](), list[tuple[int, int]]()
    for row in section.rows:
        moved.append(len(rows))
        rows.append(row)
        for added in _added_rows(row, ablations, trials):
            pairs.append((len(rows), moved[-1]))
            rows.append(added)
    return replace(section, rows=rows, pairs=[*((moved[i], moved[j]) for i, j in section.pairs), *pairs])


def _added_rows(row: Row, ablations: Sequence[Ablation], trials: Trials) -> Iterator[Row]:
    for ablation in ablations:
        if all(trials.applies(ablation, score.arm) for score in row.scores if score):
            scores = [
                each and replace(each, arm=ablated(each.arm, ablation), paper=None) for each in row.scores
            ]
            yield Row([f"{row.labels[0]} ({ablation.label})", *row.labels[1:]], scores)
