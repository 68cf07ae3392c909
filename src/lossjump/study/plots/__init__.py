"""The report's plots. Each is a single panel, so that the page can reflow them to any width."""
