"""The files of a study directory. Their keys are written out here, and nowhere else."""

import json
from pathlib import Path

from talweg.errors import InputError
from talweg.studies.study import Outcome, Plot, Record, Size, write_json

FORMAT_VERSION = 2


def open_study_directory(directory: Path, study_name: str, size: Size) -> Record:
    """Check that `directory` is new or belongs to this study, and return its settings."""
    path = directory / "settings.json"
    settings = {"version": FORMAT_VERSION, "study": study_name, "size": str(size)}
    if path.exists():
        try:
            stored = json.loads(path.read_bytes())
            version, stored_name, stored_size = stored["version"], stored["study"], stored["size"]
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is not a study's settings file: {error!r}") from error
        if version not in (1, FORMAT_VERSION):
            raise InputError(f"{path} has format version {version}, which needs a newer talweg.")
        if (stored_name, stored_size) != (study_name, str(size)):
            raise InputError(
                f"{directory} has the trials of {stored_name} at {stored_size}. "
                "Choose another --out."
            )
    write_json(path, settings)
    return settings


def encode_outcome(outcome: Outcome) -> Record:
    plots = [
        {
            "title": plot.title,
            "x": plot.x_label,
            "y": plot.y_label,
            "lines": {
                name: [[float(x), float(y)] for x, y in points]
                for name, points in plot.lines.items()
            },
        }
        for plot in outcome.plots
    ]
    values = {name: float(value) for name, value in outcome.values.items()}
    return {"version": FORMAT_VERSION, "values": values, "plots": plots}


def decode_outcome(record: Record) -> Outcome:
    """Version 1 has no "version" key, and its SANE sums over positive eigenvalues only.

    Those values are renamed, so that they are never averaged with the current definition's.
    """

    def migrate_name(name: str) -> str:
        return name if "version" in record else name.replace("SANE", "SANE (earlier definition)")

    plots = [
        Plot(
            migrate_name(plot["title"]),
            plot["x"],
            migrate_name(plot["y"]),
            {migrate_name(name): points for name, points in plot["lines"].items()},
        )
        for plot in record["plots"]
    ]
    return Outcome({migrate_name(name): x for name, x in record["values"].items()}, plots)
