"""Compares the convergence of runs, from their files alone."""
