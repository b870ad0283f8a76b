"""Looks inside one model: the plan that it gets, and where its results part from the reference."""
