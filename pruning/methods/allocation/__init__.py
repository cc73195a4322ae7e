"""From options and a budget to a choice among them."""
