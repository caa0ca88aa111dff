"""The HTML report: one self-contained file that runs no script and makes no request.

`curves`, `scores` and `poems` also serve the terminal output, and do not import matplotlib or Jinja.
"""
