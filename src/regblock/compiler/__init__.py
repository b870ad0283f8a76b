"""Joins the stages. It is imported only when the cache can't serve a program."""
