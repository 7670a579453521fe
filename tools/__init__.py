"""Listings to compare before and after a change that must leave the kernels or the plans alone."""
