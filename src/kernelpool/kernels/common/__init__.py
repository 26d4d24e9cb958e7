"""Pieces that the families of several ops share."""
