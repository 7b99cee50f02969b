"""A process's events, and what belongs to what: records to calls, calls to operators, operators to modules."""
