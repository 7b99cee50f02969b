"""Steps, their parts and their gaps, from intervals or from timers."""
