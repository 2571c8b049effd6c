"""What follows detection: `summarize` counts a table's events, and `extract` cuts their audio."""
