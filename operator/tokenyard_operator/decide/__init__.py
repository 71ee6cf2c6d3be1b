"""From what was observed to what to do and report. Nothing here does I/O or reads the clock."""
