"""Turns what a user asks for into tasks, and joins the layers below."""
