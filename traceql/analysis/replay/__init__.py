"""Steps as a graph of what waits for what, run again with a change: the critical path, and what a change would gain."""
