"""The numerical core: it takes arrays and frozen settings, returns values, and reads no files."""
