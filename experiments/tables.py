"""Markdown tables, printed a row at a time."""

from collections.abc import Sequence


def heading(title: str, columns: Sequence[str]) -> None:
    print(f"\n{title}\n")
    row(columns)
    row(["---"] * len(columns))


def row(cells: Sequence[str | float]) -> None:
    texts = [cell if isinstance(cell, str) else f"{float(f'{cell:.3g}'):g}" for cell in cells]
    print(f"| {' | '.join(texts)} |", flush=True)
