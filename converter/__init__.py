"""What users call: loading, the pipeline, verification, batches and the command line."""
