"""One self-contained HTML page for a run or an evaluation."""
