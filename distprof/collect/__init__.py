"""Getting records from the sources into the capture."""
