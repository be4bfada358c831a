"""Show results: comparisons, tables, plots, loggers, progress and videos."""
