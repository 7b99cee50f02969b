"""Files, cores and processes: what traceql needs of the machine."""
