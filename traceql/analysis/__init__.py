"""Pure functions from frames to frames, and the two classes that cache them: `Process` and `Analysis`."""
