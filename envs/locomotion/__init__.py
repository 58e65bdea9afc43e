"""Hopper, HalfCheetah and Walker2d on MJX."""
