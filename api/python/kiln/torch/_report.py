"""What `report` returns."""

import re
from collections import Counter
from typing import NamedTuple


class Entry(NamedTuple):
    module: str  # its name in the model
    part: str  # such as "linear" or "attention"
    on_kiln: bool
    reason: str  # why it is not on Kiln, or why some of its calls so far went back to PyTorch


class Report(list[Entry]):
    def __str__(self) -> str:
        """Alike modules of all layers share a line."""
        alike = Counter(entry._replace(module=re.sub(r"\b\d+\b", "*", entry.module)) for entry in self)
        rows = [("MODULE", "COUNT", "PART", "RUNS ON", "WHY")]
        for (module, part, on_kiln, reason), count in alike.items():
            side = "PyTorch" if not on_kiln else "both" if reason else "Kiln"
            rows.append((module or "(the model)", str(count), part, side, reason))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    __repr__ = __str__
