"""Edits, their saved form, and the rebuild that makes and checks them."""
