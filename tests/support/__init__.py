"""Helpers and data that the tests share."""
