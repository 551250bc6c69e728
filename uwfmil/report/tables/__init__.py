"""Tables as files: a sweep's CSV files, and the report's tables as CSV, Markdown and LaTeX."""
