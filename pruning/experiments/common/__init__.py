"""What the experiments share: set-up, runs, schedules and stored results."""
