"""Benchmark results, and their formatting as Markdown tables."""

import math
import re
from collections.abc import Iterable, Sequence
from statistics import fmean, stdev
from typing import NamedTuple


class TargetResult(NamedTuple):
    """A measured `value` with its `target`, which is a lower bound unless `is_upper_bound`."""

    description: str
    value: float
    target: float
    is_upper_bound: bool = False

    @property
    def margin(self) -> float:
        """The factor by which `value` is better than `target`. Below 1, the target is missed."""
        if not self.is_upper_bound:
            return self.value / self.target
        return self.target / self.value if self.value else math.inf


class Table(NamedTuple):
    """Formatted cells. In a Markdown page, the table follows its `marker`."""

    name: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    target_results: Sequence[TargetResult] = ()

    @property
    def marker(self) -> str:
        return f"<!-- {self.name} -->"

    def to_markdown(self) -> str:
        rows = self.header, ["---"] * len(self.header), *self.rows
        return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n{title}\n\n{Table(title, header, list(rows)).to_markdown()}", flush=True)


def format_mean_and_deviation(values: Sequence[float], decimals: int) -> str:
    """Format `values` as "mean ± standard deviation", or a single value alone."""
    mean = f"{fmean(values):.{decimals}f}"
    return f"{mean} ± {stdev(values):.{decimals}f}" if len(values) > 1 else mean


def replace_tables(page_text: str, tables: Iterable[Table]) -> str:
    """Return `page_text` with each of `tables` instead of the table below its `marker`."""
    for table in tables:
        page_text, match_count = re.subn(
            rf"({table.marker}\n\n)(\|.*\n)+", rf"\g<1>{table.to_markdown()}\n", page_text
        )
        if match_count != 1:
            raise ValueError(f"--page must have one table below {table.marker}; got {match_count}")
    return page_text


def rank_target_results(results: Iterable[TargetResult]) -> Table:
    """List `results` from the smallest margin to the largest."""
    rows = []
    for result in sorted(results, key=lambda result: result.margin):
        bound = "at most" if result.is_upper_bound else "at least"
        status = "met" if result.margin >= 1 else "**missed**"
        rows.append(
            (result.description, f"{result.value:.3g}", f"{bound} {result.target:g}", status)
        )
    return Table("ranking", ("Measure", "Result", "Target", "Status"), rows)
