"""What a trace and a result are, and how a format, a table and a section are declared."""
