"""The modifiers that a recipe is made of."""
