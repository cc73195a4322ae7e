"""`unitprune <command>`: each command is a thin absl binary."""
