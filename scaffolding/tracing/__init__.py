"""The record of a run, and the HTML page that shows it."""
