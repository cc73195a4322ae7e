"""What a model is made of: operations, groups of units, costs and cuts."""
