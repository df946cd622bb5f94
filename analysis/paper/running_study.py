"""`make study` and `make orders`, as far as the runs that are finished have decided them, or as a forecast."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from localformer.cli.overrides import key_of
from localformer.config.checks import check_curve_name
from localformer.config.families import PRESETS
from localformer.errors import check_choice, require
from localformer.runs.record import RunRecord
from localformer.user_modules import import_modules
from paper.ablations import Ablation, Trials
from paper.layout import Layout, Training
from paper.options import Options
from paper.order_arms import CAUSES, SCALES, USUAL, Data, Mixer, all_mixers, other_data
from paper.order_benchmark import Benchmark
from paper.plan import Planner
from paper.results import Results
from paper.study import study_layout


def study_so_far(options: Options, plan: Planner, is_forecast: bool = False) -> Layout:
    require(
        not options.seeds, "The study fixes its seeds, so that none both screens and confirms. Drop SEEDS."
    )
    _refuse_overrides(options, "The study", "optimizer.lr", "dataset.holdout")
    found = _results(options, plan)
    return study_layout(options.scale, lambda arm: found.of(arm).get(0), is_forecast)


def orders_so_far(options: Options, plan: Planner, is_forecast: bool = False) -> Layout:
    given = {key_of(word): word.partition("=")[2] for word in options.overrides}
    lr = given.get("optimizer.lr")
    require(
        lr or 0 not in options.seeds,
        'Seed 0 chooses the learning rates, so it cannot confirm them. Give SEEDS="1 2 3".',
    )
    keys = ("dataset.holdout", "model.window", "model.grid_conv", "model.scan")
    _refuse_overrides(options, "The benchmark", *keys)
    dataset, found = options.dataset_of_orders, _results(options, plan)
    data = other_data(dataset, options.scale, plan) if dataset else SCALES[options.scale]

    def results(arm: Training) -> Sequence[RunRecord | None]:
        return [found.of(arm).get(seed) for seed in plan.seeds(arm)]

    mixers, trials = list[Mixer](), Trials(plan)
    for mixer in _chosen_mixers(options, data):
        fitting = (each for each in options.ablations if trials.applies(each, mixer.training("")))
        mixers += [mixer, *map(mixer.ablated, fitting)]
    trials.check_each_applies()
    return replace(Benchmark(data, mixers, results, lr, is_forecast).layout(), remarks=trials.notes())


def with_users_mixers(options: Options) -> Options:
    """MIXERS may also name models and ablations. These then count as if ARGS had named them."""
    own = [word.lower() for word in options.mixers if word.lower() in (*USUAL, *CAUSES)]
    if not (others := [word for word in options.mixers if word.lower() not in own]):
        return replace(options, mixers=own)
    import timm  # these need torch

    from localformer.ablations import ABLATIONS

    import_modules(options.imports)
    models = [word for word in others if word not in ABLATIONS and (word in PRESETS or timm.is_model(word))]
    for word in others:
        check_choice("MIXERS", word, (*USUAL, *CAUSES, *ABLATIONS, *models))
    named = [Ablation(word) for word in others if word not in models]
    ablations = [*options.ablations, *(each for each in named if each not in options.ablations)]
    return replace(options, mixers=[*own, *others], models=[*options.models, *models], ablations=ablations)


def _chosen_mixers(options: Options, data: Data) -> Iterator[Mixer]:
    """Those that MIXERS names, or else the default ones that can run as asked, and then the user's models."""
    for curves in options.orders:
        check_curve_name(curves, options.imports)
    named = [word for word in options.mixers if word not in (each.name for each in options.ablations)]
    chosen = named or (*USUAL, *(CAUSES if data == SCALES["small"] else ()))
    for mixer in all_mixers(data, options.orders, options.curves, options.models, options.imports):
        is_named = mixer.key in named or mixer.label in options.models
        clashes = {*map(key_of, mixer.switches)} & {*map(key_of, options.overrides)} - {"model.pool"}
        if is_named:
            require(
                mixer.orders, f"{mixer.label} reads one curve at a time. Add one to ORDERS, such as zigzag."
            )
            require(
                not clashes, f"ARGS cannot set {' or '.join(sorted(clashes))}, since MIXERS={mixer.key} does."
            )
        if is_named or (mixer.key in chosen and mixer.orders and not clashes):
            yield mixer


def _refuse_overrides(options: Options, subject: str, *keys: str) -> None:
    for key in map(key_of, options.overrides):
        require(
            key not in keys,
            f"ARGS cannot set {key}. {subject} sets it for each run.",
        )


def _results(options: Options, plan: Planner) -> Results:
    """With RUN the user's own runs make every choice, and the project's records make none."""
    return Results(plan, uses_records=not options.run)
