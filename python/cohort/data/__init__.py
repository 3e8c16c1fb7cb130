"""Rows from files, folders, functions and the hub, and the prompts that are made of them."""
