"""Rewrites the table of keys in the docs: python -m tests.deepspeed.key_table"""

import json
from pathlib import Path

from offload_core.deepspeed._keys import HONOURED, NO_EFFECT, OLD_NAMES, OLD_SWITCHES, REFUSED

PAGE = Path(__file__).parents[2] / "docs" / "from-deepspeed.md"
MARK = "<!-- From here on, the page is written by: python -m tests.deepspeed.key_table -->"


def code(names):
    return ", ".join(f"`{name}`" for name in names if name)


def shown(value):
    if value is None:
        return ""
    return f"{value:.0e}".replace("+0", "") if type(value) is int and value >= 10**5 else json.dumps(value)


def keys_of(group):
    return code([group.section]), code(group.names.split())


def table(heading, columns, rows):
    lines = [f"| {' | '.join(cells)} |" for cells in (columns, ["---"] * len(columns), *rows)]
    return "\n".join([f"### {heading}", "", *lines])


def updated(text):
    honoured = [
        [*(code([part]) for part in key.rpartition(".")[::2]), shown(setting.default), setting.note]
        for key, setting in HONOURED.items()
    ]
    no_effect = [[*keys_of(group), group.note] for group in dict.fromkeys(NO_EFFECT.values())]
    refused = [[*keys_of(g), shown(g.unless), g.note] for g in dict.fromkeys(REFUSED.values())]
    tables = [
        table("Honoured", ["Section", "Key", "Default", "Note"], honoured),
        table("No effect here", ["Section", "Key", "Note"], no_effect),
        table("Refused", ["Section", "Key", "Accepted value", "Note"], refused),
    ]
    names = [[f"`{old}`", f"`{new}`"] for old, new in OLD_NAMES.items() if "stage3_" not in old]
    switches = [
        [f"`{old}: true`", f"`{new}: {json.dumps(value)}`"] for old, (new, value) in OLD_SWITCHES.items()
    ]
    tables.append(table("Old names", ["Old", "Means"], names + switches))
    return "\n\n".join([text[: text.index(MARK)] + MARK, *tables]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))
