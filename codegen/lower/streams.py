"""Hyperconnections."""
