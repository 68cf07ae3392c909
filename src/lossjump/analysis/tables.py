"""Tables as text."""

import pandas as pd


def format_markdown_table(table: pd.DataFrame) -> str:
    """Return `table` as Markdown, without its index and without reformatting its numbers."""
    return table.to_markdown(index=False, tablefmt="github", disable_numparse=True) + "\n"
