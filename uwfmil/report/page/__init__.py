"""The HTML page that holds the sections."""
