"""What the suites share: the machine, the traces, and how figures are found and printed."""
