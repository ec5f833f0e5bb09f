"""Scoring a model on a data set, and checking a data set by itself."""
