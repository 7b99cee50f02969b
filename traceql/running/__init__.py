"""From paths to results: finding files, the cache and the engines."""
