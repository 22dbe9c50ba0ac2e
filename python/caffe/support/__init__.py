"""Files, errors, logs and tables, which know nothing of nets."""
