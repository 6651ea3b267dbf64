"""Perfetto traces: `encoder` knows the format, and `layout` the job."""
