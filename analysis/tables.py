"""`make tableN`, `make study`, `make orders`, `make tables` and `make status`."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from localformer.cli.overrides import key_of
from localformer.cli.settings import composing, slurm_request
from localformer.config.schema import RunConfig
from localformer.errors import reporting_errors, require
from localformer.files import claim_report, resolved
from localformer.launch.findings import read_measurements
from localformer.launch.jobs import Job, describe, survey, tally
from localformer.launch.schedule import complete, other_code_message, refuse_other_code
from localformer.launch.slurm import sbatch_script
from localformer.provenance.source import Snapshot
from localformer.reports.sheet import Sheet
from localformer.reports.writing import as_text, write_sheet
from localformer.runs.finding import run_folders
from localformer.runs.folder import RunFolder
from localformer.runs.metrics import SCORES
from localformer.runs.reuse import matching_result, refuse
from localformer.user_modules import import_modules
from paper import matched
from paper.ablations import Trials, with_ablations
from paper.budget import Budget
from paper.classification import table4, table7, table8
from paper.costs import Estimator
from paper.extrapolation import table6
from paper.file_names import table_stem
from paper.filling import fill
from paper.layout import Layout
from paper.model_counter import ModelCounter
from paper.options import CURVE_TABLES, Options, read_options
from paper.plan import Planner
from paper.records import recorded_trainings
from paper.resources import Site
from paper.running_study import orders_so_far, study_so_far, with_users_mixers
from paper.segmentation import add_sizes, table5

LAYOUTS = {layout.__name__: layout for layout in (table4, table5, table6, table7, table8)}
# Their later runs depend on the results of their earlier ones.
IN_ROUNDS = {"study": study_so_far, "orders": orders_so_far}
# The scales that have only some of the tables, and some of `IN_ROUNDS`.
AT_SCALE = {"medium": (("table4", "table6", "table7"), ("orders",)), "matched": (tuple(matched.LAYOUTS), ())}


def main() -> None:
    with reporting_errors():
        options = with_users_mixers(read_options([*CURVE_TABLES, *LAYOUTS, *IN_ROUNDS, "tables", "status"]))
        if "status" in options.targets:
            return _print_status(options)
        if options.run == "plan":
            return _print_plan(options)
        _make_tables(options)


def _make_tables(options: Options) -> None:
    snapshot, (plan, layouts, jobs) = Snapshot(), _plan(options)
    tasks = {name: _task(layout, plan) for name, layout in layouts.items()}
    names = [name for name in _names(options) if name in layouts or name in CURVE_TABLES]
    stems = {name: table_stem(name, tasks.get(name), options) for name in names}
    overwrite = "overwrite=true" in options.overrides
    failed, allowed = list[str](), options.budget
    with ExitStack() as claims:
        for stem in stems.values():
            claims.enter_context(claim_report(stem, "tables", overwrite, option='ARGS="overwrite=true"'))
        while options.trains and jobs:
            failed, allowed = _train(options, plan, jobs, snapshot, allowed)
            if IN_ROUNDS.keys().isdisjoint(layouts):
                break
            before, (plan, layouts, jobs) = layouts, _plan(options)
            if layouts == before:
                break
        for name, stem in stems.items():
            _write(name, stem, layouts.get(name), options, plan)
        require(not failed, "Not every run finished:\n" + "\n".join(failed))


def _write(name: str, stem: Path, layout: Layout | None, options: Options, plan: Planner) -> None:
    sheet = _sheet(name, layout, options, plan) if layout else _curve_sheet(name, options)
    sheet.names = options.names
    write_sheet(sheet, stem)
    print(f"{as_text(sheet)}\nWrote {stem}.md, .tex and .csv\n", flush=True)
    if layout and name == "orders":
        from drawing.differences import draw_orders  # matplotlib is slow to import

        if draw_orders(sheet, stem, SCORES[layout.sections[0].scores()[0].key]):
            print(f"Wrote {stem}.png and .pdf\n", flush=True)


def _task(layout: Layout, plan: Planner) -> str:
    return str(plan.own_settings(next(layout.arms())).task)


def _names(options: Options) -> list[str]:
    """The tables that the targets stand for."""
    tables, others = AT_SCALE.get(options.scale, (tuple(LAYOUTS), tuple(IN_ROUNDS)))
    groups = {"status": tables, "tables": tables if options.data else (*CURVE_TABLES, *tables)}
    names = list(dict.fromkeys(name for target in options.targets for name in groups.get(target, [target])))
    require(
        set(names) <= {*CURVE_TABLES, *tables, *others},
        f"SCALE={options.scale} has only {', '.join((*tables, *others))}. Choose another scale.",
    )
    return names


def _plan(options: Options) -> tuple[Planner, dict[str, Layout], list[Job]]:
    plan = Planner(options.for_command, options.runs, options.seeds)
    with composing("train_cls"):  # so that Hydra starts once for all runs
        layouts = _layouts(options, plan)
        arms = [arm for layout in layouts.values() for arm in layout.arms()]
        plan.compose_ahead(arms)
        plan.check_switches(arms)
        jobs = [job for job, _ in plan.jobs(arms).values()]
    datasets = sorted({str(job.config.dataset.name) for job in jobs})
    others = [word for word in options.overrides if key_of(word) != "dataset.root"]
    if len(datasets) > 1 and others != options.overrides:
        require(
            not options.trains,
            f"One dataset.root cannot hold {' and '.join(datasets)}. Put them in one folder, or link "
            'them there, and give ARGS="data_dir=FOLDER".',
        )
        return _plan(replace(options, overrides=others))  # finished runs are found without it
    return plan, layouts, jobs


def _layout(name: str, scale: str) -> Layout:
    return matched.LAYOUTS[name]() if scale == "matched" else LAYOUTS[name](scale)


def _layouts(options: Options, plan: Planner, is_forecast: bool = False) -> dict[str, Layout]:
    """The targets' tables of trained models, with only the sections on `options.data`."""
    layouts = {
        name: IN_ROUNDS[name](options, plan, is_forecast)
        if name in IN_ROUNDS
        else _layout(name, options.scale)
        for name in _names(options)
        if name not in CURVE_TABLES
    }
    if options.data and layouts:
        layouts = _on_data(layouts, options, plan)
    trials = Trials(plan)
    for name in layouts.keys() - IN_ROUNDS if options.ablations else ():
        layouts[name] = with_ablations(layouts[name], options.ablations, trials)
    trials.check_each_applies()
    return {name: replace(each, remarks=[*each.remarks, *trials.notes()]) for name, each in layouts.items()}


def _on_data(layouts: dict[str, Layout], options: Options, plan: Planner) -> dict[str, Layout]:
    datasets, kept = set(), {}
    for name, layout in layouts.items():
        if name == "orders":  # it has followed DATA already
            kept[name] = layout
            continue
        on = [plan.dataset(section.arms()[0]) for section in layout.sections]
        datasets.update(on)
        if sections := [each for each, data in zip(layout.sections, on, strict=True) if data == options.data]:
            kept[name] = replace(layout, sections=sections)
    targets = " ".join(options.targets)
    require(kept, f"{targets} has no rows on DATA={options.data}. It has {', '.join(sorted(datasets))}.")
    return kept


def _print_status(options: Options) -> None:
    jobs, snapshot = _plan(options)[2], Snapshot()
    states = survey(jobs, snapshot)
    print(*map(describe, [job.path for job in jobs], states), sep="\n")
    print(f"The tables at SCALE={options.scale}: {tally(states)}")
    known = {job.path for job in jobs}
    if others := [each.path for each in run_folders(resolved(options.runs)) if each.path not in known]:
        found = survey(others, snapshot)
        print("", *map(describe, others, found), f"Other runs in {options.runs}: {tally(found)}", sep="\n")
    if message := other_code_message(jobs, states):
        print(f"\n{message}")


def _budget(
    options: Options, plan: Planner, jobs: list[Job], hours: float | None, snapshot: Snapshot | None = None
) -> Budget:
    records = recorded_trainings() if options.scale in ("small", "matched") else []
    with composing("train_cls"):
        forecast = _layouts(options, plan, is_forecast=True)
        plan.compose_ahead(arm for layout in forecast.values() for arm in layout.arms())
        estimator = Estimator(read_measurements(), ModelCounter(), records)
        budget = Budget(jobs, forecast, plan, estimator, Site.read(options.overrides), snapshot)
    if hours is not None:
        budget.limit(hours)
    return budget


def _print_plan(options: Options) -> None:
    plan, _, jobs = _plan(options)
    budget = _budget(options, plan, jobs, options.budget)
    states = [budget.states[job.path] for job in jobs]
    sheet = budget.sheet(
        f"The plan for {' '.join(options.targets)} ({options.scale} scale). Nothing is started.",
        marks_additions=options.scale == "paper",
    )
    print(as_text(sheet))
    if message := other_code_message(jobs, states):
        print(f"{message}\n")
    if first := [
        job for job in budget.missing if not (budget.states[job.path].is_live or budget.waits_for(job))
    ]:
        requests = [budget.site.fitted(job, budget.costs[job.path]).resources for job in first]
        count, request = requests.count(requests[0]), slurm_request(options.overrides) | dict(requests[0])
        print(
            f"RUN=slurm would submit {count} job(s) with this script, and any others with their own requests:\n"
        )
        print(sbatch_script(request, count, options.runs))


def _train(
    options: Options,
    plan: Planner,
    jobs: list[Job],
    snapshot: Snapshot,
    allowed: float | None,
) -> tuple[list[str], float | None]:
    """Finish the jobs that fit the `allowed` GPU-hours. Returns those that failed, and the hours that are left."""
    for job, state in zip(jobs, survey(jobs, snapshot), strict=True):
        if (
            state.name == "done"
            and isinstance(job.config, RunConfig)
            and (result := matching_result(job.config, RunFolder(job.path)))
        ):
            refuse(plan.today.changed_inputs(result, job.config), job.path)  # as the job's own command would
    request = slurm_request(options.overrides) if options.run == "slurm" else None
    if request or allowed is not None:
        budget = _budget(options, plan, jobs, allowed, snapshot)
        refuse_other_code(jobs, [budget.states[job.path] for job in jobs])
        if allowed is not None:
            jobs, allowed = budget.jobs, allowed - budget.hours(job.path for job in budget.jobs)
        print(*budget.total(), sep="\n", flush=True)
        if request:
            jobs = [budget.site.fitted(job, budget.costs.get(job.path)) for job in jobs]
    return complete(jobs, snapshot, request) if jobs else [], allowed


def _curve_sheet(name: str, options: Options) -> Sheet:
    from paper import curve_study  # it needs torch, which the others do not wait for

    import_modules(options.imports)
    return getattr(curve_study, name)(options.curves)


def _sheet(name: str, layout: Layout, options: Options, plan: Planner) -> Sheet:
    papers = LAYOUTS[name]("paper") if name in LAYOUTS and options.scale != "paper" else None
    only = f", only {options.data}" if options.data and name != "orders" else ""
    layout = replace(layout, title=f"{layout.title} ({options.scale} scale{only})")
    sheet = fill(layout, plan, papers, with_papers=name not in IN_ROUNDS)
    if name == "table5":
        add_sizes(sheet, layout, plan)
    changed = options.departures(_task(layout, plan))
    cautions = [
        f"Changed from this scale's recipe: {' '.join(changed)}." if changed else "",
        "Seconds of training: this tests the code, and no claim." if options.scale == "smoke" else "",
        *plan.departures(layout.arms()),
        sheet.caution,
    ]
    sheet.caution = " ".join(filter(None, cautions))
    if sheet.for_paper:
        sheet.for_paper.caution = sheet.caution
    if sheet.commands:
        sheet.commands.insert(0, options.make_command(name))
    return sheet


if __name__ == "__main__":
    main()
