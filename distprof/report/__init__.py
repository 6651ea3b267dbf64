"""The job model, told to people and to scripts."""
