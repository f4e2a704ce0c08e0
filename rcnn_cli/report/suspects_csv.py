"""`suspects.csv`: the labels most worth checking, for a spreadsheet or a script."""

from pathlib import Path

from rcnn_cli.metrics.summary import Scores
from rcnn_cli.metrics.suspects import KINDS
from rcnn_cli.report.spreadsheet import as_text, write_csv

SUSPECTS = "suspects.csv"
_BOX = ("x", "y", "width", "height")
_COLUMNS = ("file_name", "kind", *_BOX, "label", "suggested", "score", "annotation", *(f"suggested_{x}" for x in _BOX))


def write_suspects(folder: Path, scores: Scores) -> None:
    """With no labels to doubt, the file has only its heading."""
    write_csv(folder / SUSPECTS, _COLUMNS, _rows(scores))


def _rows(scores: Scores) -> list[list[object]]:
    if not ((analysis := scores.analyses.get("bbox")) and (suspects := analysis.suspects)):
        return []
    dataset, results, rows = scores.dataset, analysis.results, list[list[object]]()
    objects, names = dataset.objects, ["", *map(as_text, dataset.classes)]
    for kind, row, detection, score in zip(suspects.kinds, suspects.objects, suspects.detections, suspects.scores):
        table, place = (objects, row) if row >= 0 else (results, detection)
        rows.append(
            [
                as_text(dataset.images.names[table.images[place]]),
                KINDS[kind],
                *table.boxes_xywh[place].round(2).tolist(),
                names[objects.labels[row]] if row >= 0 else "",
                names[results.labels[detection]] if detection >= 0 else "",
                round(score, 4),
                as_text(objects.ids[row]) if row >= 0 else "",
                *(results.boxes_xywh[detection].round(2).tolist() if detection >= 0 else [""] * 4),
            ]
        )
    return rows
