"""One module for each command, named after it. It defines `command`, and is imported only when asked for."""
