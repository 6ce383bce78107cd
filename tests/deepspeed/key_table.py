"""Rewrites the table of keys in the docs: python -m tests.deepspeed.key_table"""

import json
from pathlib import Path

from offload_core.deepspeed._keys import OLD_SWITCHES, OTHER_NAMES, TABLE, Treatment

PAGE = Path(__file__).parents[2] / "docs" / "from-deepspeed.md"
MARK = "<!-- From here on, the page is written by: python -m tests.deepspeed.key_table -->"


def code(names):
    return ", ".join(f"`{name}`" for name in names if name)


def value_of(row):
    if row.treatment is Treatment.NO_EFFECT:
        return []
    if row.default is None:
        return [""]
    is_large = type(row.default) is int and row.default >= 10**5
    return [f"{row.default:.0e}".replace("+0", "") if is_large else json.dumps(row.default)]


def table(heading, columns, rows):
    lines = [f"| {' | '.join(cells)} |" for cells in (columns, ["---"] * len(columns), *rows)]
    return "\n".join([f"### {heading}", "", *lines])


def updated(text):
    value_columns = {Treatment.HONOURED: ["Default"], Treatment.REFUSED: ["Accepted value"]}
    tables = [
        table(
            treatment.value,
            ["Section", "Key", *value_columns.get(treatment, []), "Note"],
            [
                [code([row.section]), code(row.names), *value_of(row), row.note]
                for row in TABLE
                if row.treatment is treatment
            ],
        )
        for treatment in Treatment
    ]
    names = [[f"`{old}`", f"`{new}`"] for old, new in OTHER_NAMES.items() if "stage3_" not in old]
    switches = [
        [f"`{old}: true`", f"`{new}: {json.dumps(value)}`"] for old, (new, value) in OLD_SWITCHES.items()
    ]
    tables.append(table("Old names", ["Old", "Means"], names + switches))
    return "\n\n".join([text[: text.index(MARK)] + MARK, *tables]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))
