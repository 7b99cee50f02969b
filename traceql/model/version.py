__version__ = "0.1.0"

JSON_LINES_VERSION = 1  # of the timer log, which capture writes and the log reader reads
