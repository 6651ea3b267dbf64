"""ROCm's SQLite profile format, schema 3."""
