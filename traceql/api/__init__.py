"""What the public functions do: find files, read them through the cache, analyse, and hand results to reports."""
