"""Prints a benchmark's tables as Markdown."""

import pandas as pd


def show(title: str, table: pd.DataFrame) -> None:
    table = table.round(1).reset_index().map(str)
    lines = [map(str, table.columns), ["---"] * table.shape[1], *table.to_numpy()]
    print(f"\n{title}\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n")


def with_mean(table: pd.DataFrame) -> pd.DataFrame:
    return pd.concat([table, table.mean().to_frame("mean").T]).rename_axis("shift")
