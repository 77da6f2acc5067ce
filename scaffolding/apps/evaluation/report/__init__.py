"""An evaluation's results for people and programs: terminal, HTML and CSV."""
