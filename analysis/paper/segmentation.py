"""Table 5."""

from dataclasses import replace

from localformer.errors import UserError
from localformer.reports.sheet import NOTHING, Block, Cell, Sheet
from paper import reported
from paper.arms import ADAMW, SEEDS, experiment, model_name, with_fewer_seeds
from paper.classification import PAIR
from paper.extrapolation import TUNED_SIDES, tuned
from paper.layout import Layout, Row, Score, Section, Training, in_twos
from paper.plan import Planner

DATA = {"paper": "ADE20K", "small": "CamVid", "smoke": "digit scenes"}
SETTINGS = {"small": ("dataset=camvid", ADAMW), "smoke": ("dataset=digit_scenes", "train.max_steps=30")}


def table5(scale: str) -> Layout:
    rows = []
    for size in TUNED_SIDES if scale == "paper" else ["nano"]:
        for family, curve in PAIR:
            label, name = model_name(family, size), None
            if scale == "paper":
                label, name = f"{label}-{TUNED_SIDES[size]}", f"upernet_{family}_{size}"
                arm = replace(experiment(name), init=tuned(family, size), command="train_seg")
            else:
                settings = (f"model={family}_nano", f"flatten={curve}", *SETTINGS[scale])
                arm = with_fewer_seeds(Training(settings, SEEDS[scale], command="train_seg"))
            rows.append(Row([label], [Score(arm, "miou", reported.of_experiment(name).get("miou"))]))
    start = "starts from Table 6's tuned run of its seed" if scale == "paper" else "is trained from scratch"
    section = Section(DATA[scale], ["Backbone"], ["mIoU"], rows, in_twos(rows))
    return Layout(
        "Table 5: semantic segmentation with UperNet",
        [section],
        [f"Each backbone {start}."],
        [reported.quoted(5)],
    )


def add_sizes(sheet: Sheet, layout: Layout, plan: Planner) -> None:
    """Parameters and multiply-adds, counted on the models themselves. That needs no run, but it needs mmseg."""
    try:
        from paper.segmenter_size import measure
    except UserError as error:
        sheet.notes.append(f"Parameters and multiply-adds are not shown. {error}")
        return
    rows: list[list[str | Cell]] = []
    for row, arm in zip(layout.sections[0].rows, layout.arms(), strict=True):
        config = plan.job(arm, 0).config
        size, paper = measure(config), reported.of_experiment(config.experiment)
        ours = size.parameters / 1e6, size.as_the_paper_counts / 1e9, size.multiply_adds / 1e9
        millions, counted, everything = (Cell(f"{value:.2f}", value) for value in ours)
        theirs = [paper.get(key, NOTHING) for key in ("parameters", "multiply_adds")]
        rows.append(
            [row.name, str(config.dataset.image_size), millions, theirs[0], counted, theirs[1], everything]
        )
    columns = ["Params (M)", "paper's params", "Multiply-adds (G)", "paper's multiply-adds", "In full (G)"]
    sheet.blocks.insert(2, Block("Sizes", ["Backbone", "Image side"], columns, rows))
    if sheet.for_paper:
        [scores], labels = sheet.for_paper.blocks, len(layout.sections[0].labels)
        sizes = {row[0]: [row[2], row[4]] for row in rows}
        lines = [[*line[:labels], *sizes.get(line[0], ["", ""]), *line[labels:]] for line in scores.rows]
        sheet.for_paper.blocks = [
            replace(scores, columns=[columns[0], columns[2], *scores.columns], rows=lines)
        ]
        sheet.for_paper.notes.append(
            "Multiply-adds count only convolutions and MLPs, as the paper's figures imply."
        )
    sheet.notes.append(
        "Multiply-adds are counted as the paper's figures imply: convolutions and MLPs only. "
        "In full adds attention, with its projections, and the auxiliary head."
    )
