"""What the GPU's time buys: operators against the roofline, modules and lines of code, and memory."""
