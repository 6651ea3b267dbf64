"""The job model in the formats of other tools."""
