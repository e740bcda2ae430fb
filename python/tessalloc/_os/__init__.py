"""Every call that depends on the operating system. The rest of the package is portable."""
