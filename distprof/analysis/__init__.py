"""What a job's data means. Everything here is a pure function of the job model."""
